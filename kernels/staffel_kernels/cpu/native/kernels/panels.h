// Weights in panels. A panel holds TILE_COLUMNS outputs as [input, output], so a matmul reads it
// from front to back. A format needs only a size and a way to widen 16 weights in registers.
#pragma once

#include "vector/tile.h"

// With BF16_PAIRS an "input" is two neighbouring ones, and the rows that it meets are pairs too.
// PACKED is bf16 as packed.h describes it. Its panels vary in size, and are read with `unpack`.
// FP8, INT4 and FP4 are quantised, as quantised.h describes. WORDS is what `unpack` returns.
// INT16 and PACKED_INT16 are as int16.h describes, and their "inputs" are pairs too.
typedef enum { BF16, F16, F32, BF16_PAIRS, PACKED, INT16, PACKED_INT16, FP8, INT4, FP4, WORDS } Format;

typedef struct {
    const char *scales;  // panels too, with an "input" for each group's scales and zero points
    int64_t scale_format, group_count, group_size, has_zero_points;
    const int32_t *ids;  // each input's group, or NULL if groups are runs
} Groups;

typedef struct {
    const char *bytes;
    int64_t format, panel_count, input_count;
    Groups groups;  // of quantised weights; else all zeros
} Panels;

INLINE bool is_quantised(const Panels *panels) { return panels->format >= FP8; }

INLINE bool is_int16(const Panels *panels) {
    return panels->format == INT16 || panels->format == PACKED_INT16;
}

INLINE int64_t bytes_per_input(Format format) {
    if (format == INT16) return PLAIN_PAIR_BYTES;
    if (format == PACKED_INT16) return PACKED_PAIR_BYTES;
    if (format == PACKED) return CODED_ROW_BYTES;
    if (format == WORDS) return PLAIN_ROW_BYTES;
    if (format >= FP8) return format == FP8 ? TILE_COLUMNS : TILE_COLUMNS / 2;
    return TILE_COLUMNS * (format >= F32 ? 4 : 2);
}

// The start of a panel that is not int16. For `panel == panel_count` it is the end of the last one.
INLINE const void *panel_at(const Panels *panels, int64_t panel) {
    if (panels->format == PACKED) return panels->bytes + ((const int64_t *)panels->bytes)[panel];
    return panels->bytes + panel * panels->input_count * bytes_per_input(panels->format);
}

// The start of a group of an int16 panel, where its scales are.
INLINE const uint8_t *int16_group_at(const Panels *panels, Format format, int64_t panel,
                                     int64_t group) {
    int64_t groups = panel * divide_up(panels->input_count, GROUP_PAIRS) + group;
    int64_t pairs = panel * panels->input_count + group * GROUP_PAIRS;
    return (const uint8_t *)panels->bytes + groups * SCALES_BYTES + pairs * bytes_per_input(format);
}

// The int16 weights that a pair of inputs has for the lower or upper 16 outputs.
INLINE vec load_pairs(Format format, const uint8_t *row, int half) {
    return format == INT16 ? vec_load((const float *)row + half * LANES)
                           : vec_unpack_int16(row, half);
}

// The weights that one input has for the 16 outputs from `column` on.
INLINE vec load_weights(Format format, const void *panel, int64_t input, int column) {
    int64_t index = input * TILE_COLUMNS + column;
    if (format == BF16) return vec_load_bf16((const uint16_t *)panel + index);
    if (format == F16) return vec_load_f16((const uint16_t *)panel + index);
    return vec_load((const float *)panel + index);
}

_Static_assert((int)ROW_WEIGHTS == (int)TILE_COLUMNS, "a packed row is one input of a panel");

// A place in a panel. Only a packed one has a table and runs.
typedef struct {
    Table table;
    const uint8_t *next;
    RunLength coded_count;  // of rows before the next plain one
} PanelReader;

INLINE void start_run(PanelReader *reader, const uint8_t *run) {
    memcpy(&reader->coded_count, run, sizeof(RunLength));
    reader->next = run + sizeof(RunLength);
}

INLINE PanelReader start_reading(const Panels *panels, int64_t panel) {
    PanelReader reader = {.next = panel_at(panels, panel)};
    if (panels->format != PACKED) return reader;
    reader.table = table_load(reader.next);
    start_run(&reader, reader.next + TABLE_BYTES);
    return reader;
}

// The weights that the next input has for all of the panel's outputs, for vec_word to widen.
INLINE vec unpack(PanelReader *reader) {
    const uint8_t *row = reader->next;
    if (__builtin_expect(reader->coded_count-- != 0, true)) {
        reader->next += CODED_ROW_BYTES;
        return vec_decode(reader->table, row);
    }
    start_run(reader, row + PLAIN_ROW_BYTES);
    return vec_load((const float *)row);
}
