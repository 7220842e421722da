// The sequences of a step: the part of `Batch` in interface/batch.py that says where tokens are.
#pragma once

#include "kernel.h"

typedef struct {
    const int32_t *count;
    Indices starts, positions;
    const int32_t *page_table;
    int64_t table_height, table_width;
} Sequences;

// One sequence's share of the step: its positions [start, end), which lie from `first_row` on.
typedef struct {
    int64_t first_row, start, end;
    Indices pages;
} Chunk;

INLINE Chunk chunk_of(const Sequences *sequences, int64_t index) {
    int64_t first_row = sequences->starts.values[index];
    int64_t row_count = sequences->starts.values[index + 1] - first_row;
    int64_t start = sequences->positions.values[first_row], width = sequences->table_width;
    return (Chunk){first_row, start, start + row_count,
                   {sequences->page_table + index * width, width}};
}

INLINE int64_t row_of(const Chunk *chunk, int64_t position) {
    return chunk->first_row + position - chunk->start;
}

// Whether the chunk's table has a page for each of the positions from `first` to its end.
INLINE bool has_pages(const Chunk *chunk, int64_t first, int64_t page_count) {
    int64_t skipped = first / PAGE_TOKENS;
    Indices rest = {chunk->pages.values + skipped, chunk->pages.length - skipped};
    return all_below(rest, divide_up(chunk->end, PAGE_TOKENS) - skipped, page_count);
}

// Checks all but the pages. `chunk_of` is safe once this has passed.
static inline Error check_sequences(const Sequences *sequences, int64_t row_count) {
    const int32_t *starts = sequences->starts.values, *positions = sequences->positions.values;
    int64_t count = *sequences->count;
    if (count < 1 || count > min(sequences->table_height, sequences->starts.length - 1))
        return "the sequence count is out of range";
    for (int64_t index = 0; index < count; index++) {
        int64_t start = starts[index], end = starts[index + 1];
        if (start < 0 || end <= start || end > min(row_count, sequences->positions.length))
            return "a sequence's rows are out of range";
        for (int64_t row = start; row < end; row++)
            if (positions[row] < 0 || positions[row] != positions[start] + (row - start))
                return "a sequence's positions are negative or not consecutive";
    }
    return NULL;
}
