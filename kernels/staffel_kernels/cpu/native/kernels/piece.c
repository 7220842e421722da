// Chooses the passes that multiply a piece's panels with its rows, and writes the results.

#include "piece.h"

#include "quantised.h"

enum { BURST_INPUTS = 16 };

// For one wide tile. It takes turns on the panels, if there are several.
INLINE void matmul_in_bursts(int rows, Format format, Sums sums, const Piece *piece) {
    if (rows > WIDE_TILE_ROWS) return;
    PanelReader readers[STREAMED_PANELS];
    int count = 0;
    EACH_PANEL(piece) readers[count++] = start_reading(piece->weights, panel);
    bool has_bursts = rows <= STREAMED_ROWS;
    int64_t input_count = piece->weights->input_count;
    int64_t length = has_bursts ? BURST_INPUTS : input_count;
    Reading how = {format, NO_STRIP, has_bursts ? STREAM_PREFETCH_BYTES : PREFETCH_BYTES};
    Pass pass = {.x_stride = piece->x_stride};
    for (int64_t first = 0; first < input_count; first += length) {
        move_to(&pass, sums, piece, first, length);
        ROLLED for (int i = 0; i < count; i++, pass.sums += rows * TILE_COLUMNS)
            pass_over_panel(rows, 0, how, &pass, &readers[i]);
    }
}

// Only the first pass unpacks. The others read the words that it leaves, or a plain panel again.
INLINE void add_tile(int rows, Format format, bool is_top, Pass *pass, PanelReader *reader,
                     const uint8_t *start) {
    Reading again = {format == PACKED ? WORDS : format, NO_STRIP, 0};
    if (format == PACKED && is_top)
        pass_over_panel(rows, 0, (Reading){PACKED, STRIP_OF_WORDS, 0}, pass, reader);
    else
        pass_over_panel(rows, 0, again, pass, &(PanelReader){.next = start});
    if (tile_vectors(rows) < TILE_VECTORS)
        pass_over_panel(rows, 1, again, pass, &(PanelReader){.next = start});
}

// Each tile widens the weights for itself.
INLINE void matmul_by_tiles(Format format, Sums sums, const Piece *piece, Strip strip) {
    Pass pass = first_pass(piece, strip, pass_count(piece->row_count));
    PanelReader reader = start_reading(piece->weights, piece->first_panel);
    for (int64_t first = 0; first < piece->weights->input_count; first += STRIP_INPUTS) {
        const uint8_t *start =
            format == PACKED ? (uint8_t *)strip : reader.next + first * bytes_per_input(format);
        move_to(&pass, sums, piece, first, STRIP_INPUTS);
        for (int row = 0, rows; row < piece->row_count; row += rows, move_down(&pass, rows)) {
            rows = tile_height(piece->row_count - row);
            WITH_CONSTANT_ROWS(add_tile, rows, format, row == 0, &pass, &reader, start);
        }
    }
}

// A wide tile, whose registers have room for it, widens the weights once for the tall ones.
INLINE void matmul_by_floats(Format format, Sums sums, const Piece *piece, Strip strip) {
    int64_t rest = piece->row_count - WIDE_TILE_ROWS;
    Pass pass = first_pass(piece, strip, 1 + pass_count(rest));
    PanelReader reader = start_reading(piece->weights, piece->first_panel);
    for (int64_t first = 0; first < piece->weights->input_count; first += STRIP_INPUTS) {
        move_to(&pass, sums, piece, first, STRIP_INPUTS);
        pass_over_panel(WIDE_TILE_ROWS, 0, (Reading){format, STRIP_OF_FLOATS, 0}, &pass, &reader);
        move_down(&pass, WIDE_TILE_ROWS);
        add_floats(&pass, rest);
    }
}

INLINE void matmul_unquantised(Format format, Sums sums, const Piece *piece) {
    _Alignas(64) Strip strip;
    if (piece->row_count <= WIDE_TILE_ROWS) {
        WITH_CONSTANT_ROWS(matmul_in_bursts, piece->row_count, format, sums, piece);
    } else if (tile_vectors(TILE_ROWS) < TILE_VECTORS && piece->row_count > TILE_ROWS) {
        matmul_by_floats(format, sums, piece, strip);
    } else {
        matmul_by_tiles(format, sums, piece, strip);
    }
}

// Adds to the sums of the piece's panels, which lie one below the other.
static void matmul_panels(Sums sums, const Piece *piece) {
    switch (piece->weights->format) {
    case PACKED:
        return matmul_unquantised(PACKED, sums, piece);
    case BF16:
        return matmul_unquantised(BF16, sums, piece);
    case F16:
        return matmul_unquantised(F16, sums, piece);
    case F32:
        return matmul_unquantised(F32, sums, piece);
    case INT16:
    case PACKED_INT16:
        return KERNEL(matmul_int16)(sums, piece);
#if defined(STAFFEL_AVX512)
    case BF16_PAIRS:
        return matmul_unquantised(BF16_PAIRS, sums, piece);
#endif
    default:
        return matmul_quantised(sums, piece);
    }
}

static void write_linear(const Piece *piece, int64_t panel, const float *sums) {
    int64_t first = panel * TILE_COLUMNS, width = min(TILE_COLUMNS, piece->output_count - first);
    for (int64_t row = 0; row < piece->row_count; row++, sums += TILE_COLUMNS) {
        float *out = piece->out + row * piece->out_stride + first;
        for (int64_t i = 0; i < width; i += LANES) {
            vec sum = vec_load(sums + i);
            if (piece->bias)
                sum = vec_add(sum, vec_load_some(piece->bias + first + i, width - i, 0));
            vec_store_some(out + i, width - i, sum);
        }
    }
}

static void write_swiglu(const Piece *piece, int64_t panel, const float *sums) {
    int64_t first = panel * LANES, left = piece->output_count - first;
    for (int64_t row = 0; row < piece->row_count; row++, sums += TILE_COLUMNS) {
        vec gate = vec_load(sums), up = vec_load(sums + LANES);
        if (piece->bias) {
            gate = vec_add(gate, vec_load_some(piece->bias + first, left, 0));
            up = vec_add(up, vec_load_some(piece->bias + piece->output_count + first, left, 0));
        }
        float *out = piece->out + row * piece->out_stride + first;
        vec_store_some(out, left, vec_activate(piece->activation, gate, up));
    }
}

// The piece must have no more panels than are read side by side.
static void compute(const Piece *piece) {
    _Alignas(64) Sums sums;
    int64_t row = 0;
    EACH_PANEL(piece) row += piece->row_count;
    memset(sums, 0, row * sizeof *sums);
    matmul_panels(sums, piece);
    row = 0;
    EACH_PANEL(piece) {
        (piece->activation ? write_swiglu : write_linear)(piece, panel, sums[row]);
        row += piece->row_count;
    }
}

// A layer's experts are all cut alike, though their formats and row counts may differ.
void KERNEL(matmul_piece)(const Piece *piece) {
    int64_t count = divide_up(piece->weights->panel_count - piece->first_panel, piece->piece_count);
    if (count <= side_by_side(piece->weights, piece->row_count)) return compute(piece);
    Piece single = *piece;
    single.piece_count = piece->weights->panel_count;
    EACH_PANEL(piece) {
        single.first_panel = panel;
        compute(&single);
    }
}
