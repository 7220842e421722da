// The inner loops of matmuls with weights. A pass adds a range of inputs to one tile of sums.
//
// A wide tile takes all of a panel's columns in one pass. A tall one has registers for only half of
// them, and makes two. The first pass over a panel may leave a strip of it in the cache for the
// others, which then need not unpack it, or need not even widen it.
#pragma once

#include "piece.h"
#include "vector/pairs.h"

enum { STRIP_INPUTS = 768 };  // shorter strips would stay in L1, but measure slower

typedef vec Strip[TILE_VECTORS][STRIP_INPUTS];

// What a pass leaves in a strip. Words fill only the first half.
typedef enum { NO_STRIP, STRIP_OF_WORDS, STRIP_OF_FLOATS } Saving;

typedef struct {
    float *sums;  // the tile's first row
    const float *x;
    int64_t x_stride, input_count;
    vec (*strip)[STRIP_INPUTS];
    // Prefetches the next panel at an even pace, to keep memory busy in every pass over this one.
    uintptr_t ahead, bytes_per_input;
} Pass;

// How a pass reads its panel. Each of these is a constant, so that each kind gets its own loop.
typedef struct {
    Format format;
    Saving saving;
    int distance;  // at which it prefetches its own panel; 0 to prefetch the next one instead
} Reading;

INLINE void add_input(int rows, int first, Reading how, bool is_in_run, Tile *tile,
                      const Pass *pass, PanelReader *reader, int64_t k) {
    vec weights[TILE_VECTORS];
    if (how.format == PACKED || how.format == WORDS) {
        vec words = how.format == WORDS ? vec_load((const float *)reader->next)
                    : is_in_run         ? vec_decode(reader->table, reader->next)
                                        : unpack(reader);
        if (how.saving == STRIP_OF_WORDS) pass->strip[0][k] = words;
        UNROLL for (int v = 0; v < tile_vectors(rows); v++) weights[v] = vec_word(words, first + v);
    } else {
        UNROLL for (int v = 0; v < tile_vectors(rows); v++)
            weights[v] = load_weights(how.format, reader->next, 0, (first + v) * LANES);
    }
    if (is_in_run) reader->next += bytes_per_input(how.format);
    if (how.saving == STRIP_OF_FLOATS)
        UNROLL for (int v = 0; v < tile_vectors(rows); v++) pass->strip[v][k] = weights[v];
    if (how.format == BF16_PAIRS)
        tile_add_pairs(tile, rows, pass->x + k, pass->x_stride, weights);
    else
        tile_add(tile, rows, pass->x + k, pass->x_stride, weights);
}

// For the tile's columns from vector `first` on. It moves `source` past the inputs.
INLINE void pass_over_panel(int rows, int first, Reading how, Pass *given, PanelReader *source) {
    Pass pass = *given;
    PanelReader reader = *source;
    Tile tile;
    tile_load(&tile, rows, pass.sums + first * LANES, TILE_COLUMNS);
    for (int64_t k = 0; k < pass.input_count;) {
        int64_t end = pass.input_count;
        if (how.format == PACKED) {
            end = min(end, k + reader.coded_count);
            reader.coded_count -= end - k;
        }
        for (; k < end; k++, pass.ahead += pass.bytes_per_input) {
            if (!how.distance) prefetch_to_l2(pass.ahead);
            UNROLL for (int line = 0; line < bytes_per_input(how.format); line += CACHE_LINE_BYTES)
                if (how.distance) prefetch_to_l1((uintptr_t)reader.next + how.distance + line);
            add_input(rows, first, how, true, &tile, &pass, &reader, k);
        }
        if (how.format == PACKED && k < pass.input_count)
            add_input(rows, first, how, false, &tile, &pass, &reader, k++);
    }
    tile_store(&tile, rows, pass.sums + first * LANES, TILE_COLUMNS);
    given->ahead = pass.ahead;
    *source = reader;
}

INLINE void pass_over_floats(int rows, Pass *given) {
    Pass pass = *given;
    ROLLED for (int v = 0; v < TILE_VECTORS; v += tile_vectors(rows)) {
        Tile tile = {0};
        tile_load(&tile, rows, pass.sums + v * LANES, TILE_COLUMNS);
        int64_t k = 0;
        for (; k + TURN_INPUTS <= pass.input_count; k += TURN_INPUTS) {
            prefetch_to_l2(pass.ahead);
            pass.ahead += TURN_INPUTS * pass.bytes_per_input;
            tile_add_turn(&tile, rows, pass.x + k, pass.x_stride, &pass.strip[v][k], STRIP_INPUTS);
        }
        ROLLED for (; k < pass.input_count; k++) {
            vec weights[] = {pass.strip[v][k], pass.strip[1][k]};
            tile_add(&tile, rows, pass.x + k, pass.x_stride, weights);
        }
        tile_store(&tile, rows, pass.sums + v * LANES, TILE_COLUMNS);
    }
    given->ahead = pass.ahead;
}

INLINE void move_down(Pass *pass, int rows) {
    pass->sums += rows * TILE_COLUMNS;
    pass->x += rows * pass->x_stride;
}

// Adds a strip of floats to `row_count` rows, tile by tile.
static void add_floats(Pass *pass, int64_t row_count) {
    for (int rows; row_count; row_count -= rows, move_down(pass, rows)) {
        rows = tile_height(row_count);
        WITH_CONSTANT_ROWS(pass_over_floats, rows, pass);
    }
}

INLINE int64_t pass_count(int64_t row_count) {
    return divide_up(row_count, TILE_ROWS) * (TILE_VECTORS / tile_vectors(tile_height(row_count)));
}

// Begins the first of `pass_count` passes over a panel.
INLINE Pass first_pass(const Piece *piece, Strip strip, int64_t pass_count) {
    return (Pass){
        .x_stride = piece->x_stride,
        .strip = strip,
        .ahead = (uintptr_t)panel_at(piece->weights, piece->first_panel + 1),
        .bytes_per_input = divide_up(bytes_per_input(piece->weights->format), pass_count),
    };
}

// Turns to the top tile, and to up to `count` inputs from `first` on.
INLINE void move_to(Pass *pass, Sums sums, const Piece *piece, int64_t first, int64_t count) {
    pass->sums = sums[0];
    pass->x = (const float *)piece->x + first;
    pass->input_count = min(count, piece->weights->input_count - first);
}
