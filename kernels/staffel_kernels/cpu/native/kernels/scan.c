// The scan of recurrent layers: how the work is divided, and what goes to and from the pages and
// rings. scan_block.h has the computation.
//
// A task takes some heads of one key head through a chunk, block by block. Several tasks may read
// the same ring of keys, so new keys are written to it only after all of them have ended.

#include <stdlib.h>

#include "recurrent.h"
#include "scan_block.h"

enum { TASK_HEADS = 8 };

typedef struct {
    RecurrentStep step;
    Rows out, qkv, gates;
    const float *rates, *step_bias;  // [head]
    const float *skip;               // [head] for Mamba-2, and NULL for the delta rule
} Scan;

typedef struct {
    const Scan *call;
    Chunk chunk;
    Rings rings;
    int64_t key_head;
    int64_t start;  // the position of the block in hand
    Block block;
} Walk;

// A head's state is read from its page where it can be, and otherwise from a padded copy.
typedef struct {
    const float *current;
    float *copy;  // [key size, value stride]
} State;

INLINE int64_t group_size(const RecurrentCache *cache) {
    return cache->head_count / cache->key_head_count;
}

// A chunk's tokens from here on go to the rings: the next chunk cannot start in an earlier block.
INLINE int64_t first_kept(const Chunk *chunk) {
    return max(chunk->start, max(0, chunk->end - ROLLBACK_TOKENS) / PAGE_TOKENS * PAGE_TOKENS);
}

INLINE int64_t ring_place(int64_t head, int64_t position) {
    return head * SCAN_RING + position % SCAN_RING;
}

INLINE void copy_floats(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_store_some(to + i, count - i, vec_load_some(from + i, count - i, 0));
}

// Copies `count` floats, and fills `to` with zeros up to `padded_count`.
INLINE void copy_padded(float *to, int64_t padded_count, const float *from, int64_t count) {
    for (int64_t i = 0; i < padded_count; i += LANES)
        vec_store(to + i, vec_load_some(from + i, count - i, 0));
}

// Copies a query or a key, which the delta rule also normalises and multiplies by `scale`.
INLINE void prepare(float *to, const float *from, const Scan *call, float scale) {
    int64_t size = call->step.cache.key_size;
    vec factor = vec_splat(call->skip ? 1 : scale / sqrtf(sum_of_squares(from, size) + 1e-6f));
    for (int64_t i = 0; i < size; i += LANES)
        vec_store_some(to + i, size - i, vec_mul(vec_load_some(from + i, size - i, 0), factor));
}

static void load_queries_and_keys(Walk *walk) {
    const Scan *call = walk->call;
    Block *block = &walk->block;
    int64_t size = block->key_size;
    const float *ring = walk->rings.keys + ring_place(walk->key_head, walk->start) * size;
    for (int64_t t = 0; t < block->fresh.first; t++)
        copy_padded(key_at(block, t), block->key_stride, ring + t * size, size);
    for (int64_t t = block->fresh.first; t < block->fresh.end; t++) {
        const float *row = row_at(&call->qkv, row_of(&walk->chunk, walk->start + t));
        const float *query = row + walk->key_head * size;
        vec_store(query_at(block, t) + block->key_stride - LANES, vec_splat(0));
        vec_store(key_at(block, t) + block->key_stride - LANES, vec_splat(0));
        prepare(query_at(block, t), query, call, 1 / sqrtf((float)size));
        prepare(key_at(block, t), query + key_width(&call->step.cache), call, 1);
    }
}

static void load_gates(Walk *walk, int64_t head) {
    const Scan *call = walk->call;
    Block *block = &walk->block;
    float a[LANES] = {0}, b[LANES] = {0}, steps[LANES];
    for (int64_t t = block->fresh.first; t < block->fresh.end; t++) {
        const float *gates = row_at(&call->gates, row_of(&walk->chunk, walk->start + t));
        a[t] = gates[head];
        if (block->is_delta) b[t] = gates[call->step.cache.head_count + head];
    }
    vec_store(steps, vec_softplus(vec_add(vec_load(a), vec_splat(call->step_bias[head]))));
    vec_store(block->strengths, block->is_delta ? vec_sigmoid(vec_load(b)) : vec_load(steps));
    const float *ring = walk->rings.log_decays + ring_place(head, walk->start);
    float sum = 0;
    for (int64_t t = 0; t < block->fresh.end; t++) {
        sum = t < block->fresh.first ? ring[t] : sum + call->rates[head] * steps[t];
        block->log_decays[t] = sum;
    }
}

// The updates of earlier tokens come from the ring. Those of fresh ones start as their values.
static void load_updates(Walk *walk, int64_t head) {
    const RecurrentCache *cache = &walk->call->step.cache;
    Block *block = &walk->block;
    int64_t size = cache->value_size, column = 2 * key_width(cache) + head * size;
    const float *ring = walk->rings.updates + ring_place(head, walk->start) * size;
    for (int64_t t = 0; t < block->fresh.first; t++)
        copy_padded(update_at(block, t), block->value_stride, ring + t * size, size);
    for (int64_t t = block->fresh.first; t < block->fresh.end; t++) {
        const float *row = row_at(&walk->call->qkv, row_of(&walk->chunk, walk->start + t));
        copy_padded(update_at(block, t), block->value_stride, row + column, size);
    }
}

static void store_tokens(const Walk *walk, int64_t head) {
    const Block *block = &walk->block;
    int64_t size = walk->call->step.cache.value_size;
    for (int64_t t = block->fresh.first; t < block->fresh.end; t++) {
        int64_t position = walk->start + t, place = ring_place(head, position);
        float *out = row_at(&walk->call->out, row_of(&walk->chunk, position));
        copy_floats(out + head * size, output_at(block, t), size);
        if (position < first_kept(&walk->chunk)) continue;
        copy_floats(walk->rings.updates + place * size, update_at(block, t), size);
        walk->rings.log_decays[place] = block->log_decays[t];
    }
}

static State load_state(const Walk *walk, int64_t head, float *copy) {
    const RecurrentStep *step = &walk->call->step;
    int64_t size = step->cache.value_size, stride = walk->block.value_stride;
    float *page = page_after(&step->cache, &walk->chunk, walk->chunk.start / PAGE_TOKENS - 1);
    if (page && size == stride) return (State){matrix_in(page, step, head), copy};
    if (!page) memset(copy, 0, step->cache.key_size * stride * sizeof *copy);
    for (int64_t i = 0; page && i < step->cache.key_size; i++)
        copy_padded(copy + i * stride, stride, matrix_in(page, step, head) + i * size, size);
    return (State){copy, copy};
}

static Stripe next_stripe(const Walk *walk, const Rows *rows, int64_t column, int64_t width) {
    uintptr_t row_bytes = rows->width * sizeof(float);
    uintptr_t address = (uintptr_t)(rows->values + column);
    address += row_of(&walk->chunk, walk->start + PAGE_TOKENS) * row_bytes;
    bool is_needed = walk->start + PAGE_TOKENS < walk->chunk.end;
    return (Stripe){address, address + is_needed * width * sizeof(float), row_bytes};
}

static void complete_block(const Walk *walk, int64_t head, State *state) {
    const RecurrentStep *step = &walk->call->step;
    int64_t size = step->cache.value_size, stride = walk->block.value_stride;
    float *page = page_after(&step->cache, &walk->chunk, walk->start / PAGE_TOKENS);
    float *next = page && size == stride ? matrix_in(page, step, head) : state->copy;
    int64_t keys = key_width(&step->cache), key_size = step->cache.key_size;
    const Rows *qkv = &walk->call->qkv;
    Stripe upcoming[STRIPE_COUNT] = {
        next_stripe(walk, &walk->call->out, head * size, size),
        next_stripe(walk, qkv, 2 * keys + head * size, size),
        next_stripe(walk, qkv, keys + walk->key_head * key_size, key_size),
        next_stripe(walk, qkv, walk->key_head * key_size, key_size),
    };
    advance_state(next, state->current, &walk->block, upcoming);
    state->current = next;
    for (int64_t i = 0; page && size != stride && i < step->cache.key_size; i++)
        copy_floats(matrix_in(page, step, head) + i * size, next + i * stride, size);
}

static void scan_head(Walk *walk, int64_t head, State *state) {
    Block *block = &walk->block;
    load_gates(walk, head);
    load_updates(walk, head);
    // In a page the next head's matrix follows, and it is most likely this thread's next.
    read_state(block, state->current, state->current != state->copy);
    solve_tokens(block, block->is_delta ? 0 : walk->call->skip[head]);
    store_tokens(walk, head);
    if (block->fresh.end == PAGE_TOKENS) complete_block(walk, head, state);
}

// Allocates the block's buffers, and returns room for copies of the states, or NULL if there is no
// memory. The caller frees that.
static float *allocate(Block *block, const Scan *call, int64_t head_count) {
    const RecurrentCache *cache = &call->step.cache;
    block->is_delta = !call->skip;
    block->key_size = cache->key_size;
    block->key_stride = round_up(cache->key_size, LANES);
    block->value_stride = round_up(cache->value_size, TILE_COLUMNS);
    int64_t copies = head_count * cache->key_size * block->value_stride;
    int64_t keys = PAGE_TOKENS * block->key_stride, values = PAGE_TOKENS * block->value_stride;
    float *memory = aligned_alloc(64, (copies + 2 * keys + 3 * values) * sizeof *memory);
    if (!memory) return NULL;
    block->queries_and_keys = memory + copies;
    block->updates = block->queries_and_keys + 2 * keys;
    block->reads = block->updates + values;
    return memory;
}

static Error scan_task(const void *job, int64_t index) {
    const Scan *call = job;
    const RecurrentStep *step = &call->step;
    int64_t group = group_size(&step->cache), run_count = divide_up(group, TASK_HEADS);
    int64_t sequence = index / run_count / step->cache.key_head_count;
    Walk walk = {.call = call,
                 .chunk = chunk_of(&step->sequences, sequence),
                 .rings = rings_of(step, sequence),
                 .key_head = index / run_count % step->cache.key_head_count};
    int64_t place = index % run_count * TASK_HEADS, first_head = walk.key_head * group + place;
    int64_t head_count = min(TASK_HEADS, group - place);
    Block *block = &walk.block;
    float *copies = allocate(block, call, head_count);
    if (!copies) return OUT_OF_MEMORY;
    State states[TASK_HEADS];
    int64_t state_floats = block->key_size * block->value_stride;
    for (int64_t i = 0; i < head_count; i++)
        states[i] = load_state(&walk, first_head + i, copies + i * state_floats);
    walk.start = walk.chunk.start / PAGE_TOKENS * PAGE_TOKENS;
    for (; walk.start < walk.chunk.end; walk.start += PAGE_TOKENS) {
        block->fresh.first = max(walk.chunk.start - walk.start, 0);
        block->fresh.end = min(walk.chunk.end - walk.start, PAGE_TOKENS);
        load_queries_and_keys(&walk);
        find_dots(block);
        for (int64_t i = 0; i < head_count; i++) scan_head(&walk, first_head + i, &states[i]);
    }
    free(copies);
    return NULL;
}

static Error keep_keys_task(const void *job, int64_t sequence) {
    const Scan *call = job;
    const RecurrentCache *cache = &call->step.cache;
    Chunk chunk = chunk_of(&call->step.sequences, sequence);
    float *ring = rings_of(&call->step, sequence).keys;
    int64_t size = cache->key_size;
    for (int64_t position = first_kept(&chunk); position < chunk.end; position++) {
        const float *keys = row_at(&call->qkv, row_of(&chunk, position)) + key_width(cache);
        for (int64_t head = 0; head < cache->key_head_count; head++)
            prepare(ring + ring_place(head, position) * size, keys + head * size, call, 1);
    }
    return NULL;
}

EXPORT Error KERNEL(scan)(Pool *pool, const void *arguments) {
    const Scan *call = arguments;
    const RecurrentCache *cache = &call->step.cache;
    int64_t count = *call->qkv.count, sequence_count = *call->step.sequences.count;
    if (!has_rows(&call->qkv, count) || !has_rows(&call->out, count) ||
        !has_rows(&call->gates, count))
        return BAD_ROW_COUNT;
    if (count == 0) return NULL;
    int64_t tasks_per_sequence = cache->key_head_count * divide_up(group_size(cache), TASK_HEADS);
    Error error = check_step(&call->step, count);
    if (!error) error = pool_run(pool, scan_task, call, sequence_count * tasks_per_sequence);
    return error ? error : pool_run(pool, keep_keys_task, call, sequence_count);
}
