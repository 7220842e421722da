// The inner loops of matmuls with the int16 products that ../int16.h describes. A pass adds one
// group of inputs to one tile of sums. The first pass over a packed group leaves its plain rows in
// the cache for the others.

#include "piece.h"

enum { BURST_PAIRS = 8 };

_Static_assert(PADDING_PAIRS % BURST_PAIRS == 0, "a group is a whole number of bursts");

typedef struct {
    float *sums;  // the tile's first row
    const InputGroup *x;
    const uint16_t *scales;
    const uint8_t *rows;
    int64_t pair_count;
    vec (*plain)[TILE_VECTORS];
    // Prefetches the next panel at an even pace, to keep memory busy in every pass over this one.
    uintptr_t ahead, prefetch_stride;
} Pass;

// Each of these is a constant, so that each kind of pass gets its own loop.
typedef struct {
    Format format;
    bool has_vnni;
    // At which the only pass over a group prefetches its own panel. With 0 there are several
    // passes, which prefetch the next panel.
    int distance;
} Reading;

// For the tile's columns from vector `first` on.
INLINE void add_pair(int rows, int first, Reading how, Tile *tile, const Pass *pass, int64_t k) {
    const uint8_t *row = pass->rows + k * bytes_per_input(how.format);
    UNROLL for (int v = 0; v < tile_vectors(rows); v++) {
        vec weights = load_pairs(how.format, row, first + v);
        if (how.format == PACKED_INT16 && !how.distance) pass->plain[k][first + v] = weights;
        UNROLL for (int r = 0; r < rows; r++)
            tile->sums[r][v] =
                vec_dot_int16(pass->x[r].words + 2 * k, weights, tile->sums[r][v], how.has_vnni);
    }
}

// For two pairs of inputs.
INLINE void prefetch(int rows, Reading how, Pass *pass, int64_t k) {
    int64_t row_bytes = bytes_per_input(how.format);
    if (how.distance) {
        UNROLL for (int line = 0; line < 2 * row_bytes; line += CACHE_LINE_BYTES)
            prefetch_to_l1((uintptr_t)pass->rows + k * row_bytes + how.distance + line);
    } else {
        UNROLL for (int v = 0; v < tile_vectors(rows); v++, pass->ahead += pass->prefetch_stride)
            prefetch_to_l2(pass->ahead);
    }
}

INLINE void add_pairs(int rows, int first, Reading how, Tile *tile, Pass *pass, Span pairs) {
    ROLLED for (int64_t k = pairs.first; k < pairs.end; k += 2) {
        prefetch(rows, how, pass, k);
        add_pair(rows, first, how, tile, pass, k);
        add_pair(rows, first, how, tile, pass, k + 1);
    }
}

INLINE void add_scaled(int rows, int first, const Tile *tile, const Pass *pass) {
    EACH_SUM(rows) {
        float *sum = pass->sums + r * TILE_COLUMNS + (first + v) * LANES;
        vec scale = vec_load_bf16(pass->scales + (first + v) * LANES);
        scale = vec_mul(scale, vec_splat(pass->x[r].scale));
        vec_store(sum, vec_fma(vec_from_int32(tile->sums[r][v]), scale, vec_load(sum)));
    }
}

// Moves on to the rows below.
INLINE void add_tile(int rows, Reading how, Pass *pass) {
    ROLLED for (int v = 0; v < TILE_VECTORS; v += tile_vectors(rows)) {
        Tile tile;
        tile_clear(&tile, rows);
        add_pairs(rows, v, how, &tile, pass, (Span){0, pass->pair_count});
        add_scaled(rows, v, &tile, pass);
    }
    pass->sums += rows * TILE_COLUMNS;
    pass->x += rows;
}

// Turns to the top tile, and to a group of one of the piece's panels.
INLINE void move_to(Pass *pass, Format format, float *sums, const Piece *piece, int64_t panel,
                    int64_t group) {
    const uint8_t *start = int16_group_at(piece->weights, format, panel, group);
    pass->sums = sums;
    pass->x = (const InputGroup *)piece->x + group * piece->x_stride;
    pass->scales = (const uint16_t *)start;
    pass->rows = start + SCALES_BYTES;
    pass->pair_count = min(GROUP_PAIRS, piece->weights->input_count - group * GROUP_PAIRS);
}

INLINE void matmul_one_tile(int rows, Reading how, Sums sums, const Piece *piece) {
    if (rows > WIDE_TILE_ROWS) return;
    for (int64_t group = 0; group * GROUP_PAIRS < piece->weights->input_count; group++) {
        Pass pass = {0};
        move_to(&pass, how.format, sums[0], piece, piece->first_panel, group);
        add_tile(rows, how, &pass);
    }
}

// Takes turns on the panels, each with a tile of its own.
INLINE void matmul_in_bursts(int rows, Reading how, Sums sums, const Piece *piece) {
    if (rows > STREAMED_ROWS) return;
    for (int64_t group = 0; group * GROUP_PAIRS < piece->weights->input_count; group++) {
        Pass passes[STREAMED_INT16_PANELS] = {0};
        Tile tiles[STREAMED_INT16_PANELS];
        int count = 0;
        EACH_PANEL(piece) {
            move_to(&passes[count], how.format, sums[count * rows], piece, panel, group);
            tile_clear(&tiles[count++], rows);
        }
        for (int64_t k = 0; k < passes[0].pair_count; k += BURST_PAIRS)
            ROLLED for (int i = 0; i < count; i++)
                add_pairs(rows, 0, how, &tiles[i], &passes[i], (Span){k, k + BURST_PAIRS});
        for (int i = 0; i < count; i++) add_scaled(rows, 0, &tiles[i], &passes[i]);
    }
}

// A wide tile, whose registers have room for it, unpacks the weights once for the others.
INLINE void matmul_by_tiles(Format format, bool has_vnni, Sums sums, const Piece *piece) {
    _Alignas(64) vec plain[GROUP_PAIRS][TILE_VECTORS];
    int64_t rest = piece->row_count - WIDE_TILE_ROWS;
    Pass pass = {
        .plain = plain,
        .ahead = (uintptr_t)int16_group_at(piece->weights, format, piece->first_panel + 1, 0),
        .prefetch_stride = divide_up(bytes_per_input(format), 1 + divide_up(rest, TILE_ROWS)),
    };
    Reading again = {INT16, has_vnni, 0};
    for (int64_t group = 0; group * GROUP_PAIRS < piece->weights->input_count; group++) {
        move_to(&pass, format, sums[0], piece, piece->first_panel, group);
        add_tile(WIDE_TILE_ROWS, (Reading){format, has_vnni, 0}, &pass);
        if (format == PACKED_INT16) pass.rows = (const uint8_t *)plain;
        for (int64_t i = 0; i < rest / TILE_ROWS; i++) add_tile(TILE_ROWS, again, &pass);
        WITH_CONSTANT_ROWS(add_tile, rest % TILE_ROWS, again, &pass);
    }
}

INLINE void matmul(Format format, bool has_vnni, Sums sums, const Piece *piece) {
    if (piece->row_count > WIDE_TILE_ROWS) return matmul_by_tiles(format, has_vnni, sums, piece);
    if (STREAMED_INT16_PANELS > 1 && piece->row_count <= STREAMED_ROWS) {
        Reading how = {format, has_vnni, PREFETCH_BYTES / 2};
        WITH_CONSTANT_ROWS(matmul_in_bursts, piece->row_count, how, sums, piece);
    } else {
        Reading how = {format, has_vnni, PREFETCH_BYTES};
        WITH_CONSTANT_ROWS(matmul_one_tile, piece->row_count, how, sums, piece);
    }
}

void KERNEL(matmul_int16)(Sums sums, const Piece *piece) {
    bool is_plain = piece->weights->format == INT16;
#if defined(STAFFEL_AVX512)
    if (__builtin_cpu_supports("avx512vnni"))
        return is_plain ? matmul(INT16, true, sums, piece) : matmul(PACKED_INT16, true, sums, piece);
#endif
    is_plain ? matmul(INT16, false, sums, piece) : matmul(PACKED_INT16, false, sums, piece);
}

void KERNEL(round_row)(InputGroup *out, int64_t row_count, const float *x, int64_t width) {
    for (; width > 0; width -= GROUP_INPUTS, x += GROUP_INPUTS, out += row_count) {
        int64_t count = min(GROUP_INPUTS, width);
        // The floor stands for squares that underflow. It lets a NaN through, into the scale.
        float squares = sum_of_squares(x, count);
        out->scale = sqrtf(squares < 0x1p-100f ? 0x1p-100f : squares) / INPUT_NORM;
        float inverse = 1 / out->scale;
        for (int64_t i = 0; i < count; i++) out->words[i] = to_int16(x[i] * inverse);
        for (int64_t i = count; i < GROUP_INPUTS; i++) out->words[i] = 0;
    }
}
