// The layout of the KV cache: bf16 of shape [layer, KV head, page], each entry holding
//
//   keys    [key size, PAGE_TOKENS]      transposed, so that one vector scores a whole page
//   values  [PAGE_TOKENS, value stride]
//
// A latent (MLA) cache has one KV head and no separate keys. Each row of its values holds the
// latent and then the key's RoPE part, and that whole row is the key.
#pragma once

#include "kernel.h"

typedef struct {
    uint16_t *entries;
    int64_t layer_count, kv_head_count, page_count;
    int64_t key_size, value_size;
    int64_t value_width;  // the value size, padded to whole tiles
    int64_t value_stride;
} Cache;

INLINE bool is_latent(const Cache *cache) { return cache->key_size > cache->value_size; }

INLINE int64_t stored_key_size(const Cache *cache) { return is_latent(cache) ? 0 : cache->key_size; }

INLINE uint16_t *keys_at(const Cache *cache, int64_t layer, int64_t kv_head, int64_t page) {
    int64_t entry = (layer * cache->kv_head_count + kv_head) * cache->page_count + page;
    return cache->entries + entry * PAGE_TOKENS * (stored_key_size(cache) + cache->value_stride);
}

INLINE uint16_t *values_at(const Cache *cache, int64_t layer, int64_t kv_head, int64_t page) {
    return keys_at(cache, layer, kv_head, page) + PAGE_TOKENS * stored_key_size(cache);
}

INLINE uint16_t *latent_at(const Cache *cache, int64_t layer, int64_t slot) {
    uint16_t *page = values_at(cache, layer, 0, slot / PAGE_TOKENS);
    return page + slot % PAGE_TOKENS * cache->value_stride;
}
