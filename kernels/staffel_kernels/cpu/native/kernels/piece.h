// The unit of work of every matmul with weights: a few panels times a block of rows.
// Each output is one FMA chain over the inputs, from 0 upwards, or over the groups of int16.h.
#pragma once

#include "panels.h"
#include "vector/activations.h"

// A wide tile and then whole ones, which stay in the cache while the panels go by.
enum { BLOCK_ROWS = WIDE_TILE_ROWS + BLOCK_TILES * TILE_ROWS };

// Memory bounds a matmul of so few rows. It reads several panels side by side, because a core
// reads several streams faster than one.
enum { STREAMED_ROWS = 2 };

// How many, and how far ahead it prefetches each that is not int16. Measured on Zen 5 and on Zen 3.
#if defined(STAFFEL_AVX512)
enum { STREAMED_PANELS = 3, STREAMED_INT16_PANELS = 1, STREAM_PREFETCH_BYTES = 2560 };
#else
enum { STREAMED_PANELS = 4, STREAMED_INT16_PANELS = 3, STREAM_PREFETCH_BYTES = 1536 };
#endif

typedef struct {
    const Panels *weights;
    // It has every `piece_count`th panel, so the next piece goes on in each stream of memory.
    int64_t first_panel, piece_count;
    int64_t row_count;
    // With int16 weights, x holds the InputGroups of round_row, and its stride is between groups.
    const void *x;
    int64_t x_stride;
    float *out;  // output[0][0]; each panel adds its own offset
    int64_t out_stride, output_count;
    const float *bias;  // may be NULL; for a gated MLP, the gate's and then up's
    // With one, out = activation(gate, up), and a panel has 16 outputs of the gate, then 16 of up.
    const Activation *activation;
} Piece;

#define EACH_PANEL(piece)                                                           \
    for (int64_t panel = (piece)->first_panel; panel < (piece)->weights->panel_count; \
         panel += (piece)->piece_count)

typedef float Sums[BLOCK_ROWS][TILE_COLUMNS];

// The most panels that a matmul reads side by side.
INLINE int side_by_side(const Panels *weights, int64_t row_count) {
    if (row_count > STREAMED_ROWS || is_quantised(weights)) return 1;
    return is_int16(weights) ? STREAMED_INT16_PANELS : STREAMED_PANELS;
}

// How many pieces to cut a matrix into, for each block of rows.
INLINE int64_t piece_count(const Pool *pool, const Panels *weights, int64_t row_count) {
    int64_t count = divide_up(weights->panel_count, side_by_side(weights, row_count));
    return min(weights->panel_count, round_up(count, staffel_pool_thread_count(pool)));
}

void KERNEL(matmul_piece)(const Piece *piece);

// Adds to the sums of the piece's int16 panels, which lie one below the other.
void KERNEL(matmul_int16)(Sums sums, const Piece *piece);

// Rounds one of `row_count` rows for that. `out` is the place of its first group.
void KERNEL(round_row)(InputGroup *out, int64_t row_count, const float *x, int64_t width);
