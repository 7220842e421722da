// Kernels that treat each element by itself: gates, and the soft cap on logits.

#include "vector/activations.h"

enum { TASK_FLOATS = 8192 };

// A task has several narrow rows, or a part of one wide row such as the logits.
typedef struct {
    int64_t first_row, end_row, first_column, end_column;
} Share;

static int64_t rows_per_task(const Rows *x) { return max(1, TASK_FLOATS / max(1, x->width)); }
static int64_t tasks_per_row(const Rows *x) { return divide_up(x->width, TASK_FLOATS); }

static int64_t task_count(const Rows *x) {
    return divide_up(*x->count, rows_per_task(x)) * tasks_per_row(x);
}

static Share share_of(const Rows *x, int64_t index) {
    int64_t row = index / tasks_per_row(x) * rows_per_task(x);
    int64_t column = index % tasks_per_row(x) * TASK_FLOATS;
    return (Share){row, min(row + rows_per_task(x), *x->count), column,
                   min(column + TASK_FLOATS, x->width)};
}

typedef struct {
    Rows x, gates;  // gates are as wide as x, or have one column
    int64_t function;
} Gate;

static Error gate_task(const void *job, int64_t index) {
    const Gate *call = job;
    Share share = share_of(&call->x, index);
    Function function = call->function;
    bool is_shared = call->gates.width == 1;
    for (int64_t row = share.first_row; row < share.end_row; row++) {
        float *x = row_at(&call->x, row);
        const float *gates = row_at(&call->gates, row);
        vec factor = vec_gate(function, vec_splat(gates[0]));
        for (int64_t i = share.first_column; i < share.end_column; i += LANES) {
            int64_t left = share.end_column - i;
            if (!is_shared) factor = vec_gate(function, vec_load_some(gates + i, left, 0));
            vec_store_some(x + i, left, vec_mul(vec_load_some(x + i, left, 0), factor));
        }
    }
    return NULL;
}

EXPORT Error KERNEL(gate)(Pool *pool, const void *arguments) {
    const Gate *call = arguments;
    int64_t count = *call->x.count;
    if (!has_rows(&call->x, count) || !has_rows(&call->gates, count)) return BAD_ROW_COUNT;
    return pool_run(pool, gate_task, call, task_count(&call->x));
}

typedef struct {
    Rows logits;
    double cap;
} SoftCap;

static Error soft_cap_task(const void *job, int64_t index) {
    const SoftCap *call = job;
    Share share = share_of(&call->logits, index);
    vec cap = vec_splat((float)call->cap), inverse = vec_splat((float)(1 / call->cap));
    for (int64_t row = share.first_row; row < share.end_row; row++) {
        float *logits = row_at(&call->logits, row);
        for (int64_t i = share.first_column; i < share.end_column; i += LANES) {
            vec x = vec_mul(vec_load_some(logits + i, share.end_column - i, 0), inverse);
            vec_store_some(logits + i, share.end_column - i, vec_mul(vec_tanh(x), cap));
        }
    }
    return NULL;
}

EXPORT Error KERNEL(soft_cap)(Pool *pool, const void *arguments) {
    const SoftCap *call = arguments;
    if (!has_rows(&call->logits, *call->logits.count)) return BAD_ROW_COUNT;
    return pool_run(pool, soft_cap_task, call, task_count(&call->logits));
}
