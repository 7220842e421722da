// The matmul micro-kernels for quantised weights. An FP8 panel is [input, output]. With four bits,
// eight neighbouring inputs share a 32-bit word, so a panel is [input / 8, output].
//
// Each weight is formed as a float before it is used, so this equals a matmul with floats. A few
// rows take the weights straight from registers. More rows share a strip of them in the cache.
#pragma once

#include "passes.h"

enum { WORD_INPUTS = 8, INT4_MIDDLE = 8, FORMED_INPUTS = 256 };

typedef vec Weights[TILE_VECTORS];  // of one input

// A weight is its number * scale, plus the offset if it is INT4.
typedef struct {
    Weights scales, offsets;
} Affine;

INLINE Affine load_affine(Format format, const Piece *piece, int64_t group) {
    const Groups *groups = &piece->weights->groups;
    int64_t bytes = bytes_per_input(groups->scale_format) << groups->has_zero_points;
    const char *stored =
        groups->scales + (piece->first_panel * groups->group_count + group) * bytes;
    prefetch_to_l1((uintptr_t)stored + 4 * bytes);
    prefetch_to_l1((uintptr_t)stored + 4 * bytes + CACHE_LINE_BYTES);
    Affine affine;
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        vec scale = load_weights(groups->scale_format, stored, 0, v * LANES);
        vec zero_point = vec_splat(INT4_MIDDLE);
        if (format == INT4 && groups->has_zero_points)
            zero_point = load_weights(groups->scale_format, stored, 1, v * LANES);
        affine.scales[v] = format == FP8 ? vec_mul(scale, vec_splat(FP8_UNIT)) : scale;
        affine.offsets[v] = vec_mul(vec_sub(vec_splat(0), zero_point), scale);
    }
    return affine;
}

// Forms the weights of inputs [first, end). They are added to a tile of the piece's rows or, with
// no rows, saved in `strip`. Without `has_ids`, the inputs must be of one group.
INLINE void form_weights(int rows, Format format, bool has_ids, Tile *tile, vec *strip,
                         const Piece *piece, int64_t group, Span inputs) {
    const uint8_t *codes = panel_at(piece->weights, piece->first_panel);
    Affine affine = load_affine(format, piece, group);
    for (int64_t k = inputs.first; k < inputs.end; k += WORD_INPUTS) {
        const uint8_t *here = codes + k * bytes_per_input(format);
        UNROLL for (int i = 0; i < WORD_INPUTS * bytes_per_input(format); i += CACHE_LINE_BYTES)
            prefetch_to_l1((uintptr_t)here + i + PREFETCH_BYTES);
        Weights words, weights;
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            words[v] = vec_load((const float *)here + v * LANES);
        UNROLL for (int i = 0; i < WORD_INPUTS; i++) {
            if (has_ids) affine = load_affine(format, piece, piece->weights->groups.ids[k + i]);
            if (format == FP8) vec_load_fp8_twice(weights, here + i * TILE_COLUMNS);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                if (format == INT4)
                    weights[v] =
                        vec_fma(vec_low_nibble(words[v]), affine.scales[v], affine.offsets[v]);
                else
                    weights[v] = vec_mul(format == FP4 ? vec_low_fp4(words[v]) : weights[v],
                                         affine.scales[v]);
                words[v] = vec_drop_nibble(words[v]);
                if (!rows) strip[v * STRIP_INPUTS + k + i - inputs.first] = weights[v];
            }
            tile_add(tile, rows, (const float *)piece->x + k + i, piece->x_stride, weights);
        }
    }
}

INLINE void form_by_group(int rows, Format format, Tile *tile, vec *strip, const Piece *piece,
                          Span inputs) {
    int64_t size = piece->weights->groups.group_size, group = inputs.first / size;
    for (int64_t first = inputs.first, end; first < inputs.end; first = end, group++) {
        end = min((group + 1) * size, inputs.end);
        form_weights(rows, format, false, tile, rows ? NULL : strip + (first - inputs.first), piece,
                     group, (Span){first, end});
    }
}

INLINE void matmul_from_registers(int rows, Format format, Sums sums, const Piece *piece) {
    if (rows > WIDE_TILE_ROWS) return;
    Tile tile;
    tile_clear(&tile, rows);
    form_by_group(rows, format, &tile, NULL, piece, (Span){0, piece->weights->input_count});
    tile_store(&tile, rows, sums[0], TILE_COLUMNS);
}

static void form_strip(vec *strip, const Piece *piece, Span inputs) {
    Format format = piece->weights->format;
    if (piece->weights->groups.ids)
        form_weights(0, INT4, true, NULL, strip, piece, 0, inputs);
    else if (format == FP8)
        form_by_group(0, FP8, NULL, strip, piece, inputs);
    else if (format == INT4)
        form_by_group(0, INT4, NULL, strip, piece, inputs);
    else
        form_by_group(0, FP4, NULL, strip, piece, inputs);
}

static void matmul_from_strips(Sums sums, const Piece *piece) {
    _Alignas(64) Strip strip;
    Pass pass = first_pass(piece, strip, pass_count(piece->row_count));
    if (pass_count(piece->row_count) == 1) pass.bytes_per_input = 0;  // memory is busy as it is
    for (int64_t first = 0; first < piece->weights->input_count; first += FORMED_INPUTS) {
        move_to(&pass, sums, piece, first, FORMED_INPUTS);
        form_strip(strip[0], piece, (Span){first, first + pass.input_count});
        add_floats(&pass, piece->row_count);
    }
}

static void matmul_quantised(Sums sums, const Piece *piece) {
    Format format = piece->weights->format;
    if (piece->row_count > WIDE_TILE_ROWS || piece->weights->groups.ids) {
        matmul_from_strips(sums, piece);
    } else if (format == FP8) {
        WITH_CONSTANT_ROWS(matmul_from_registers, piece->row_count, FP8, sums, piece);
    } else if (format == INT4) {
        WITH_CONSTANT_ROWS(matmul_from_registers, piece->row_count, INT4, sums, piece);
    } else {
        WITH_CONSTANT_ROWS(matmul_from_registers, piece->row_count, FP4, sums, piece);
    }
}
