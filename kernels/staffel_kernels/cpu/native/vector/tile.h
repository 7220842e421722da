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

enum { TURN_INPUTS = 4 };

#if defined(STAFFEL_AVX2)

// A tall tile leaves three registers free, and gcc spills its sums if the loop is unrolled in C.
// Loop overhead matters here, since a core that is shared issues about three instructions a cycle.
#define ADD_ROW(r, address, low, high)         \
    ".if %c[rows] > " #r "\n"                  \
    "vbroadcastss \\i*4" address ", %%ymm13\n" \
    "vfmadd231ps %%ymm14, %%ymm13, %" #low "\n" \
    "vfmadd231ps %%ymm15, %%ymm13, %" #high "\n.endif\n"
#define ROW_SUMS(r) "+x"(tile->sums[r][0].low), "+x"(tile->sums[r][0].high)

INLINE void add_turn_to_tall(Tile *tile, int rows, const float *x, int64_t stride,
                             const vec *weights) {
    __asm__(".irp i, 0, 1, 2, 3\n"
            "vmovaps \\i*64(%[weights]), %%ymm14\n"
            "vmovaps \\i*64+32(%[weights]), %%ymm15\n"
            ADD_ROW(0, "(%[top])", 0, 1)
            ADD_ROW(1, "(%[top],%[bytes])", 2, 3)
            ADD_ROW(2, "(%[top],%[bytes],2)", 4, 5)
            ADD_ROW(3, "(%[middle])", 6, 7)
            ADD_ROW(4, "(%[top],%[bytes],4)", 8, 9)
            ADD_ROW(5, "(%[middle],%[bytes],2)", 10, 11)
            ".endr"
            : ROW_SUMS(0), ROW_SUMS(1), ROW_SUMS(2), ROW_SUMS(3), ROW_SUMS(4), ROW_SUMS(5)
            : [rows] "n"(rows), [weights] "r"(weights), [top] "r"(x), [middle] "r"(x + 3 * stride),
              [bytes] "r"(stride * sizeof *x)
            : "xmm13", "xmm14", "xmm15", "memory");
}

#endif

// As tile_add for TURN_INPUTS inputs. Input i has weights[i], and in a wide tile weights[apart + i].
INLINE void tile_add_turn(Tile *tile, int rows, const float *x, int64_t stride, const vec *weights,
                          int64_t apart) {
#if defined(STAFFEL_AVX2)
    if (tile_vectors(rows) == 1) return add_turn_to_tall(tile, rows, x, stride, weights);
#endif
#if defined(STAFFEL_AVX512)
    UNROLL
#else
    ROLLED
#endif
    for (int i = 0; i < TURN_INPUTS; i++) {
        vec own[] = {weights[i], weights[apart * (tile_vectors(rows) - 1) + i]};
        tile_add(tile, rows, x + i, stride, own);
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

// About what memory delivers to a core within its latency, as measured on Zen 5 and on Zen 3.
#if defined(STAFFEL_AVX512)
enum { PREFETCH_BYTES = 5120 };
#else
enum { PREFETCH_BYTES = 2048 };
#endif

// These take integers because an address may lie past the end of its buffer.
INLINE void prefetch_to_l1(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 3); }
INLINE void prefetch_to_l2(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }
