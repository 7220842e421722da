// The activation functions of gates and gated MLPs.
#pragma once

#include "exp_log.h"

// Numbered as in ../../arguments.py.
typedef enum { SILU, GELU, SIGMOID, CLAMPED } Function;

typedef struct {
    int64_t function;
    double alpha, limit;  // for CLAMPED
} Activation;

// a * sigmoid(x)
INLINE vec vec_times_sigmoid(vec a, vec x) {
    return vec_div(a, vec_add(vec_splat(1), vec_exp(vec_sub(vec_splat(0), x))));
}

INLINE vec vec_sigmoid(vec x) { return vec_times_sigmoid(vec_splat(1), x); }
INLINE vec vec_silu(vec x) { return vec_times_sigmoid(x, x); }

// The tanh approximation, with (1 + tanh(z)) / 2 written as sigmoid(2 z).
INLINE vec vec_gelu(vec x) {
    vec factor = vec_fma(vec_mul(x, x), vec_splat(0.0713548163f), vec_splat(1.59576912f));
    return vec_times_sigmoid(x, vec_mul(x, factor));
}

// Its absolute error is about 1e-7, near zero too.
INLINE vec vec_tanh(vec x) {
    vec one = vec_splat(1), power = vec_exp(vec_add(x, x));
    return vec_div(vec_sub(power, one), vec_add(power, one));
}

// log(1 + exp(x)). What rounding drops from the sum is added back, so small results stay accurate.
INLINE vec vec_softplus(vec x) {
    vec zero = vec_splat(0), one = vec_splat(1);
    vec small = vec_exp(vec_min(vec_sub(zero, x), x)), sum = vec_add(one, small);
    vec dropped = vec_div(vec_sub(small, vec_sub(sum, one)), sum);
    return vec_add(vec_max(zero, x), vec_add(vec_log(sum), dropped));
}

INLINE vec vec_gate(Function function, vec x) {
    return function == SILU ? vec_silu(x) : function == GELU ? vec_gelu(x) : vec_sigmoid(x);
}

// Joins a gated MLP's two projections, as `Activation` in interface/shapes.py says.
INLINE vec vec_activate(const Activation *activation, vec gate, vec up) {
    if (activation->function != CLAMPED) return vec_mul(vec_gate(activation->function, gate), up);
    float limit = (float)activation->limit;
    gate = vec_min(vec_splat(limit), gate);
    up = vec_min(vec_splat(limit), vec_max(vec_splat(-limit), up));
    vec gated = vec_times_sigmoid(gate, vec_mul(gate, vec_splat((float)activation->alpha)));
    return vec_mul(gated, vec_add(up, vec_splat(1)));
}
