// The memory of recurrent layers, all float32.
//
// A page is laid out as its block: the matrices [layer, head, key size, value size], and then the
// convolution's last inputs [layer, CONV_TAPS - 1, channel].
//
// Each batch slot has rings for each layer, in which a token's place is its position modulo the
// ring's length. They hold what the tokens of a block leave for its later ones:
//
//   inputs      [INPUT_RING, channel]             of the convolution
//   keys        [key head, SCAN_RING, key size]   normalised, under the delta rule
//   updates     [head, SCAN_RING, value size]     u in kernels/scan_block.h
//   log decays  [head, SCAN_RING]                 G there
#pragma once

#include "sequences.h"

enum { CONV_TAPS = 4, HISTORY_TOKENS = CONV_TAPS - 1, ROLLBACK_TOKENS = 13 };
enum { INPUT_RING = PAGE_TOKENS, SCAN_RING = 2 * PAGE_TOKENS };

_Static_assert(ROLLBACK_TOKENS + HISTORY_TOKENS <= INPUT_RING, "a rollback finds its inputs");
_Static_assert(ROLLBACK_TOKENS + PAGE_TOKENS <= SCAN_RING, "a rollback finds its block's tokens");

typedef struct {
    float *pages, *rings;
    int64_t page_count, slot_count, layer_count;
    int64_t head_count, key_head_count, key_size, value_size;
} RecurrentCache;

// What both recurrent kernels are called on.
typedef struct {
    RecurrentCache cache;
    int64_t layer;
    Sequences sequences;
    Indices batch_slots;
} RecurrentStep;

typedef struct {
    float *inputs, *keys, *updates, *log_decays;
} Rings;

INLINE int64_t key_width(const RecurrentCache *cache) {
    return cache->key_head_count * cache->key_size;
}

INLINE int64_t value_width(const RecurrentCache *cache) {
    return cache->head_count * cache->value_size;
}

INLINE int64_t channel_count(const RecurrentCache *cache) {
    return 2 * key_width(cache) + value_width(cache);
}

INLINE int64_t matrix_floats(const RecurrentCache *cache) {
    return cache->key_size * value_width(cache);
}

// The page for the state after a block, or NULL if there is none. Block -1 has none.
INLINE float *page_after(const RecurrentCache *cache, const Chunk *chunk, int64_t block) {
    if (block < 0 || chunk->pages.values[block] == NO_PAGE) return NULL;
    int64_t layer_floats = matrix_floats(cache) + HISTORY_TOKENS * channel_count(cache);
    return cache->pages + chunk->pages.values[block] * cache->layer_count * layer_floats;
}

INLINE float *matrix_in(float *page, const RecurrentStep *step, int64_t head) {
    const RecurrentCache *cache = &step->cache;
    return page + (step->layer * cache->head_count + head) * cache->key_size * cache->value_size;
}

INLINE float *history_in(float *page, const RecurrentStep *step, int64_t token) {
    const RecurrentCache *cache = &step->cache;
    float *histories = page + cache->layer_count * matrix_floats(cache);
    return histories + (step->layer * HISTORY_TOKENS + token) * channel_count(cache);
}

INLINE Rings rings_of(const RecurrentStep *step, int64_t sequence) {
    const RecurrentCache *cache = &step->cache;
    int64_t keys = INPUT_RING * channel_count(cache), updates = keys + SCAN_RING * key_width(cache);
    int64_t log_decays = updates + SCAN_RING * value_width(cache);
    int64_t entry = step->batch_slots.values[sequence] * cache->layer_count + step->layer;
    float *first = cache->rings + entry * (log_decays + SCAN_RING * cache->head_count);
    return (Rings){first, first + keys, first + updates, first + log_decays};
}

// Whether the chunk has the page that it reads and the last that it writes, and none out of range.
INLINE bool has_state_pages(const Chunk *chunk, int64_t page_count) {
    int64_t first = chunk->start / PAGE_TOKENS - 1, last = chunk->end / PAGE_TOKENS - 1;
    if (last >= chunk->pages.length) return false;
    for (int64_t block = max(first, 0); block <= last; block++) {
        int64_t page = chunk->pages.values[block];
        int64_t lowest = block == first || block == last ? 0 : NO_PAGE;
        if (page < lowest || page >= page_count) return false;
    }
    return true;
}

static inline Error check_step(const RecurrentStep *step, int64_t row_count) {
    Error error = check_sequences(&step->sequences, row_count);
    if (error) return error;
    if (!all_below(step->batch_slots, *step->sequences.count, step->cache.slot_count))
        return "a batch slot is out of range";
    for (int64_t sequence = 0; sequence < *step->sequences.count; sequence++) {
        Chunk chunk = chunk_of(&step->sequences, sequence);
        if (!has_state_pages(&chunk, step->cache.page_count)) return BAD_PAGE;
    }
    return NULL;
}
