// The sparse indexer's choice of each row's top k tokens.
//
// A product is one FMA chain over a head's elements, and a score one FMA chain over the heads.
// Rows go in waves, which bounds the memory for scores. In a wave, tasks first score a stretch of
// one row's tokens each, so that even a single row occupies every thread. Then a task for each row
// finds its k-th highest score by bisection, in at most 32 passes, and collects the tokens.

#include <stdlib.h>

#include "index_keys.h"
#include "sequences.h"
#include "vector/tile.h"

enum { TASK_TOKENS = 512, WAVE_ROWS = 64, WAVE_TOKENS = 1 << 20 };

typedef struct {
    IndexKeys cache;
    int64_t layer;
    Selection selection;
    Rows queries, head_weights;
    Sequences sequences;
} Select;

// A score as an integer that sorts the same way. NaN is the highest.
typedef int32_t Rank;

typedef struct {
    int64_t row, token_count;
    const int32_t *pages;
    int64_t first_task;  // its ranks start at first_task * TASK_TOKENS
} Candidates;

typedef struct {
    const Select *call;
    Candidates rows[WAVE_ROWS];
    int64_t row_count, task_count;
    Rank *ranks;
} Wave;

INLINE Rank rank_of(float score) {
    Rank bits = (Rank)to_bits(score), magnitude = bits & INT32_MAX;
    return score != score ? INT32_MAX : bits < 0 ? -magnitude : magnitude;
}

// Adds some heads' shares to the scores of two pages, and prefetches the pages in `ahead`.
INLINE void score_tile(int rows, float *scores, const float *queries, const float *weights,
                       const uint16_t *const *pages, const uint16_t *const *ahead, int64_t size) {
    for (int first = 0; first < TILE_VECTORS; first += tile_vectors(rows)) {
        Tile tile;
        tile_clear(&tile, rows);
        for (int64_t i = 0; i < size; i++) {
            vec keys[TILE_VECTORS];
            UNROLL for (int v = 0; v < tile_vectors(rows); v++) {
                keys[v] = vec_load_bf16(pages[first + v] + i * PAGE_TOKENS);
                prefetch_to_l2((uintptr_t)(ahead[first + v] + i * PAGE_TOKENS));
            }
            tile_add(&tile, rows, queries + i, size, keys);
        }
        EACH_SUM(rows) {
            float *sum = scores + (first + v) * LANES;
            vec positive = vec_max(vec_splat(0), tile.sums[r][v]);
            vec_store(sum, vec_fma(vec_splat(weights[r]), positive, vec_load(sum)));
        }
    }
}

static void score_pages(Rank *ranks, const Select *call, const Candidates *row, int64_t entry) {
    const IndexKeys *cache = &call->cache;
    const float *queries = row_at(&call->queries, row->row);
    const float *weights = row_at(&call->head_weights, row->row);
    const uint16_t *pages[2 * TILE_VECTORS];  // past the row's end these repeat its last page
    int64_t size = cache->head_size, last = (row->token_count - 1) / PAGE_TOKENS;
    for (int i = 0; i < 2 * TILE_VECTORS; i++)
        pages[i] = index_keys_at(cache, call->layer, row->pages[min(entry + i, last)]);
    float scores[TILE_COLUMNS] = {0};
    for (int64_t head = 0, rows; head < cache->head_count; head += rows) {
        rows = tile_height(cache->head_count - head);
        WITH_CONSTANT_ROWS(score_tile, rows, scores, queries + head * size, weights + head, pages,
                           pages + TILE_VECTORS, size);
    }
    for (int i = 0; i < TILE_COLUMNS; i++) ranks[i] = rank_of(scores[i]);
}

static Error score_task(const void *job, int64_t index) {
    const Wave *wave = job;
    const Candidates *row = &wave->rows[wave->row_count - 1];
    while (row->first_task > index) row--;
    Rank *ranks = wave->ranks + row->first_task * TASK_TOKENS;
    int64_t first = (index - row->first_task) * TASK_TOKENS;
    int64_t end = min(first + TASK_TOKENS, row->token_count);
    for (int64_t token = first; token < end; token += TILE_COLUMNS)
        score_pages(ranks + token, wave->call, row, token / PAGE_TOKENS);
    return NULL;
}

INLINE int64_t count_above(const Rank *ranks, int64_t count, Rank bound) {
    uint32_t above = 0;
    for (int64_t i = 0; i < count; i++) above += ranks[i] > bound;
    return above;
}

// Finds a bound such that the top k are all the ranks above it, and the first few equal to it.
static Rank find_bound(const Rank *ranks, int64_t count, int64_t top_k) {
    int64_t low = INT32_MIN, high = INT32_MAX;
    while (low < high) {
        int64_t middle = low + (high - low) / 2, above = count_above(ranks, count, (Rank)middle);
        if (above == top_k) return (Rank)middle;
        if (above > top_k)
            low = middle + 1;
        else
            high = middle;
    }
    return (Rank)low;
}

static Error choose_task(const void *job, int64_t index) {
    const Wave *wave = job;
    const Candidates *row = &wave->rows[index];
    int64_t count = row->token_count, top_k = wave->call->selection.top_k;
    int32_t *slots = selected_at(&wave->call->selection, row->row);
    if (count <= top_k) {
        for (int64_t first = 0; first < count; first += PAGE_TOKENS) {
            int32_t slot = row->pages[first / PAGE_TOKENS] * PAGE_TOKENS;
            for (int i = 0; i < min(PAGE_TOKENS, count - first); i++) slots[first + i] = slot + i;
        }
        return NULL;
    }
    const Rank *ranks = wave->ranks + row->first_task * TASK_TOKENS;
    Rank bound = find_bound(ranks, count, top_k);
    int64_t ties_left = top_k - count_above(ranks, count, bound);
    for (int64_t token = 0; token < count; token++)
        if (ranks[token] >= bound && (ranks[token] > bound || ties_left-- > 0))
            *slots++ = row->pages[token / PAGE_TOKENS] * PAGE_TOKENS + token % PAGE_TOKENS;
    return NULL;
}

// Runs the wave and empties it.
static Error run_wave(Pool *pool, Wave *wave) {
    wave->ranks = aligned_alloc(64, max(wave->task_count, 1) * TASK_TOKENS * sizeof(Rank));
    if (!wave->ranks) return OUT_OF_MEMORY;
    Error error = pool_run(pool, score_task, wave, wave->task_count);
    if (!error) error = pool_run(pool, choose_task, wave, wave->row_count);
    free(wave->ranks);
    wave->row_count = wave->task_count = 0;
    return error;
}

static Error add_chunk(Pool *pool, Wave *wave, const Chunk *chunk) {
    if (!has_pages(chunk, 0, wave->call->cache.page_count)) return BAD_PAGE;
    Error error = NULL;
    for (int64_t count = chunk->start + 1; count <= chunk->end && !error; count++) {
        wave->rows[wave->row_count++] =
            (Candidates){row_of(chunk, count - 1), count, chunk->pages.values, wave->task_count};
        if (count > wave->call->selection.top_k) wave->task_count += divide_up(count, TASK_TOKENS);
        if (wave->row_count == WAVE_ROWS || wave->task_count * TASK_TOKENS >= WAVE_TOKENS)
            error = run_wave(pool, wave);
    }
    return error;
}

EXPORT Error KERNEL(index_select)(Pool *pool, const void *arguments) {
    const Select *call = arguments;
    int64_t count = *call->queries.count;
    if (!has_rows(&call->queries, count) || !has_rows(&call->head_weights, count) ||
        count > call->selection.capacity)
        return BAD_ROW_COUNT;
    if (count == 0) return NULL;
    Error error = check_sequences(&call->sequences, count);
    Wave wave = {.call = call};
    for (int64_t index = 0; index < *call->sequences.count && !error; index++) {
        Chunk chunk = chunk_of(&call->sequences, index);
        error = add_chunk(pool, &wave, &chunk);
    }
    return error ? error : run_wave(pool, &wave);
}
