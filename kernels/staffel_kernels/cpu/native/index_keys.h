// The layout of a sparse indexer's cache: bf16 of shape [layer, page, head size, PAGE_TOKENS].
// A page's keys are transposed, so that one vector scores them all.
#pragma once

#include "kernel.h"

typedef struct {
    uint16_t *entries;
    int64_t page_count, head_count, head_size;
} IndexKeys;

INLINE uint16_t *index_keys_at(const IndexKeys *cache, int64_t layer, int64_t page) {
    return cache->entries + (layer * cache->page_count + page) * cache->head_size * PAGE_TOKENS;
}
