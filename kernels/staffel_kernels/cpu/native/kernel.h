// The calling convention of kernels, and the arguments that kernels have in common.
//
// A kernel takes one struct whose fields are all 8 bytes wide: pointers, int64_t and double.
// Python fills it in field order (see ../launcher.py) after checking shapes and types. Counts and
// indices sit inside tensors and change between replays, so kernels check those themselves.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "pool.h"

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))

typedef Error Kernel(Pool *pool, const void *arguments);

#define OUT_OF_MEMORY "out of memory"
#define BAD_ROW_COUNT "row counts differ, or exceed their buffers"
#define BAD_PAGE "a page is out of range"
#define BAD_SLOT "a slot is out of range"

enum { PAGE_TOKENS = 16, NO_PAGE = -1, NO_SLOT = -1 };

typedef struct {
    float *values;
    const int32_t *count;
    int64_t capacity, width;
} Rows;

typedef struct {
    const int32_t *values;
    int64_t length;
} Indices;

// The tokens that a sparse indexer chose for each row.
typedef struct {
    int32_t *slots;  // [capacity, top k]
    int64_t capacity, top_k;
} Selection;

typedef struct {
    int64_t first, end;  // the end is not included
} Span;

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

INLINE uint32_t to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE float *row_at(const Rows *rows, int64_t row) { return rows->values + row * rows->width; }

INLINE bool has_rows(const Rows *rows, int64_t count) {
    return *rows->count == count && 0 <= count && count <= rows->capacity;
}

INLINE int32_t *selected_at(const Selection *selection, int64_t row) {
    return selection->slots + row * selection->top_k;
}

// Whether the first `count` indices exist and lie in [lowest, limit).
INLINE bool all_within(Indices indices, int64_t count, int64_t lowest, int64_t limit) {
    if (count > indices.length) return false;
    for (int64_t i = 0; i < count; i++)
        if (indices.values[i] < lowest || indices.values[i] >= limit) return false;
    return true;
}

INLINE bool all_below(Indices indices, int64_t count, int64_t limit) {
    return all_within(indices, count, 0, limit);
}
