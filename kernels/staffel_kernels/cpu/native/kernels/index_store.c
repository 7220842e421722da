// The sparse indexer's RoPE, and normalising and storing its new keys.

#include <stdlib.h>

#include "index_keys.h"
#include "rope.h"
#include "vector/vector.h"

enum { TASK_ROWS = 4 };

typedef struct {
    IndexKeys cache;
    int64_t layer;
    Rows queries, keys;
    const float *weight, *bias;
    double eps;
    Rope rope;
    Indices slots;
} IndexStore;

static void layer_norm(float *out, const float *x, const IndexStore *call) {
    int64_t size = call->cache.head_size;
    vec sum = vec_splat(0);
    for (int64_t i = 0; i < size; i += LANES) sum = vec_add(sum, vec_load_some(x + i, size - i, 0));
    float mean = vec_total(sum) / (float)size;
    for (int64_t i = 0; i < size; i++) out[i] = x[i] - mean;
    float scale = 1 / sqrtf(sum_of_squares(out, size) / (float)size + (float)call->eps);
    for (int64_t i = 0; i < size; i++) out[i] = out[i] * scale * call->weight[i] + call->bias[i];
}

static Error index_store_task(const void *job, int64_t index) {
    const IndexStore *call = job;
    int64_t size = call->cache.head_size, end = min((index + 1) * TASK_ROWS, *call->keys.count);
    float *key = malloc(size * sizeof *key);
    if (!key) return OUT_OF_MEMORY;
    for (int64_t row = index * TASK_ROWS; row < end; row++) {
        rotate_heads(&call->rope, row, row_at(&call->queries, row), call->cache.head_count, size);
        int64_t slot = call->slots.values[row];
        if (slot == NO_SLOT) continue;
        layer_norm(key, row_at(&call->keys, row), call);
        rotate_heads(&call->rope, row, key, 1, size);
        uint16_t *stored = index_keys_at(&call->cache, call->layer, slot / PAGE_TOKENS);
        stored += slot % PAGE_TOKENS;
        for (int64_t i = 0; i < size; i++) stored[i * PAGE_TOKENS] = to_bf16(key[i]);
    }
    free(key);
    return NULL;
}

EXPORT Error KERNEL(index_store)(Pool *pool, const void *arguments) {
    const IndexStore *call = arguments;
    int64_t count = *call->keys.count;
    if (!has_rows(&call->keys, count) || !has_rows(&call->queries, count)) return BAD_ROW_COUNT;
    Error error = check_positions(&call->rope, count);
    if (!error) error = check_slots(call->slots, count, call->cache.page_count);
    return error ? error : pool_run(pool, index_store_task, call, divide_up(count, TASK_ROWS));
}
