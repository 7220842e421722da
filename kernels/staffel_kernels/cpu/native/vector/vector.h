// Vectors of 16 floats. Every file in ../kernels is compiled once per instruction set over this
// header. The lane count, and so the order of every sum, is the same on all of them.
#pragma once

#include <math.h>

#include "int16.h"
#include "packed.h"

enum { LANES = 16 };

// An array stays in registers only if every loop over it is unrolled. ROLLED keeps a short loop
// around a whole tile from being unrolled too, which would spill registers.
#if defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#endif

// Rounds to nearest, ties to even.
INLINE uint16_t to_bf16(float x) {
    uint32_t bits = to_bits(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// FP8 (E4M3) is widened by moving its bits to these places in f16, whose exponent has a larger bias.
// Unlike a move straight to float32, that never makes a subnormal float, which processors are slow at.
enum { FP8_IN_F16 = (int16_t)0xbf80, FP8_UNIT = 256, FP8_MAX = 448 };

static const float FP4_VALUES[LANES] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                        -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

// Clamps, and rounds to nearest, ties to even. NaN becomes the largest number.
INLINE uint8_t to_fp8(float x) {
    float size = fabsf(x) < FP8_MAX ? fabsf(x) : FP8_MAX;
    uint32_t bits = to_bits(size), sign = to_bits(x) >> 31 << 7;
    // The last bit of 2^14 is worth as much as that of a subnormal FP8 number.
    if (size < 0x1p-6f) return sign | (to_bits(size + 0x1p14f) - to_bits(0x1p14f));
    return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3));
}

#if defined(STAFFEL_AVX512)
#include "avx512.h"
#elif defined(STAFFEL_AVX2)
#include "avx2.h"
#else
#include "portable.h"
#endif

// Loads up to `count` floats, and `fill` into the remaining lanes.
INLINE vec vec_load_some(const float *from, int64_t count, float fill) {
    if (count >= LANES) return vec_load(from);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : fill;
    return vec_load(lanes);
}

INLINE void vec_store_some(float *to, int64_t count, vec a) {
    if (count >= LANES) {
        vec_store(to, a);
        return;
    }
    float lanes[LANES];
    vec_store(lanes, a);
    for (int i = 0; i < count; i++) to[i] = lanes[i];
}

INLINE float vec_first(vec a) {
    float lanes[LANES];
    vec_store(lanes, a);
    return lanes[0];
}

// Adds the upper half of the lanes to the lower half until one is left.
INLINE float vec_total(vec a) {
    typedef float Four __attribute__((vector_size(16)));
    Four fours[4];
    vec_store((float *)fours, a);
    Four sums = (fours[0] + fours[2]) + (fours[1] + fours[3]);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

INLINE float vec_highest(vec a) {
    float lanes[LANES];
    vec_store(lanes, a);
    UNROLL for (int level = 1; level <= 4; level++)
        for (int i = 0, half = LANES >> level; i < half; i++)
            lanes[i] = lanes[i] > lanes[i + half] ? lanes[i] : lanes[i + half];
    return lanes[0];
}

INLINE float sum_of_squares(const float *values, int64_t count) {
    vec squares = vec_splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec part = vec_load_some(values + i, count - i, 0);
        squares = vec_fma(part, part, squares);
    }
    return vec_total(squares);
}

// The highest of `count` floats, NaNs aside; -inf if there is none.
INLINE float highest_of(const float *values, int64_t count) {
    vec highest = vec_splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES)
        highest = vec_max(vec_load_some(values + i, count - i, -INFINITY), highest);
    return vec_highest(highest);
}
