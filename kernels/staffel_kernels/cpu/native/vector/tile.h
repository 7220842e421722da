// The inner loop of every matmul: a tile of sums held in registers, each its own FMA chain.
// A tile's shape decides only which chains advance together, so it never changes a result.
#pragma once

#include "vector.h"

// Matmuls advance 32 columns at a time: in one pass if the registers allow, or else in two.
enum { TILE_VECTORS = 2, TILE_COLUMNS = TILE_VECTORS * LANES };

typedef struct {
    vec sums[TILE_ROWS][TILE_VECTORS];
} Tile;

INLINE int tile_vectors(int rows) { return rows <= WIDE_TILE_ROWS ? TILE_VECTORS : 1; }

// The height of the next tile: 8 rows in tiles of at most 6 run faster as 4 + 4 than as 6 + 2.
INLINE int tile_height(int64_t rows_left) {
    return (int)divide_up(rows_left, divide_up(rows_left, TILE_ROWS));
}

#define EACH_SUM(rows) \
    UNROLL for (int r = 0; r < (rows); r++) UNROLL for (int v = 0; v < tile_vectors(rows); v++)

INLINE void tile_clear(Tile *tile, int rows) { EACH_SUM(rows) tile->sums[r][v] = vec_splat(0); }

INLINE void tile_load(Tile *tile, int rows, const float *from, int64_t stride) {
    EACH_SUM(rows) tile->sums[r][v] = vec_load(from + r * stride + v * LANES);
}

INLINE void tile_store(const Tile *tile, int rows, float *to, int64_t stride) {
    EACH_SUM(rows) vec_store(to + r * stride + v * LANES, tile->sums[r][v]);
}

// sums[r] += x[r * stride] * weights
INLINE void tile_add(Tile *tile, int rows, const float *x, int64_t stride, const vec *weights) {
    EACH_SUM(rows) {
        tile->sums[r][v] = vec_fma(vec_splat(x[r * stride]), weights[v], tile->sums[r][v]);
    }
}

// Calls function(rows, ...) with `rows` as a constant, so that each height gets its own loop.
#define WITH_CONSTANT_ROWS(function, rows, ...) \
    switch (rows) {                             \
        ROWS_CASE(1, function, __VA_ARGS__)     \
        ROWS_CASE(2, function, __VA_ARGS__)     \
        ROWS_CASE(3, function, __VA_ARGS__)     \
        ROWS_CASE(4, function, __VA_ARGS__)     \
        ROWS_CASE(5, function, __VA_ARGS__)     \
        ROWS_CASE(6, function, __VA_ARGS__)     \
        ROWS_CASE(7, function, __VA_ARGS__)     \
        ROWS_CASE(8, function, __VA_ARGS__)     \
    }

#define ROWS_CASE(rows, function, ...)                      \
    case rows:                                              \
        if (rows <= TILE_ROWS) function(rows, __VA_ARGS__); \
        break;

_Static_assert(TILE_ROWS <= 8, "WITH_CONSTANT_ROWS needs a case for every height");

enum { CACHE_LINE_BYTES = 64 };

// These take integers because an address may lie past the end of its buffer.
INLINE void prefetch_to_l1(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 3); }
INLINE void prefetch_to_l2(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }
