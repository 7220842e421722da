// RoPE, and the checks that every kernel makes before it stores keys.
#pragma once

#include "kernel.h"

typedef struct {
    const float *cos_sin_cache;  // [position, size]: cosines, then sines. NULL for no RoPE.
    int64_t position_count, size;
    Indices positions;
} Rope;

// Rotates the front of each of a row's heads, in place.
static void rotate_heads(const Rope *rope, int64_t row, float *restrict heads, int64_t head_count,
                         int64_t head_size) {
    if (!rope->cos_sin_cache) return;
    int64_t half = rope->size / 2;
    const float *restrict cos_sin = rope->cos_sin_cache + rope->positions.values[row] * rope->size;
    for (float *head = heads; head < heads + head_count * head_size; head += head_size) {
        for (int64_t i = 0; i < half; i++) {
            float low = head[i], high = head[half + i];
            float cosine = cos_sin[i], sine = cos_sin[half + i];
            head[i] = low * cosine - high * sine;
            head[half + i] = high * cosine + low * sine;
        }
    }
}

static Error check_positions(const Rope *rope, int64_t count) {
    bool fit = !rope->cos_sin_cache || all_below(rope->positions, count, rope->position_count);
    return fit ? NULL : "a position is out of range";
}

static Error check_slots(Indices slots, int64_t count, int64_t page_count) {
    return all_within(slots, count, NO_SLOT, page_count * PAGE_TOKENS) ? NULL : BAD_SLOT;
}
