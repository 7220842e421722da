// The inner loops of attention. A sequence is cut into segments at multiples of SEGMENT_TOKENS.
// For each query, each segment gives a partial result that depends on nothing else:
//
//   score[t]  one FMA chain over the head's elements, of the scaled query with key t
//   weight[t] exp(score[t] - the segment's highest score), summed in 16 lanes
//   values    one FMA chain over t for each element, of weight[t] with value t
//
// Partial results are then merged from the first segment that the query sees to the last. A sliding
// window hides tokens, but does not move the segments.
#pragma once

#include "cache.h"
#include "vector/exp_log.h"
#include "vector/tile.h"

enum { SEGMENT_PAGES = 16, SEGMENT_TOKENS = SEGMENT_PAGES * PAGE_TOKENS };

_Static_assert((int)PAGE_TOKENS == (int)LANES, "one vector scores one page");

// A partial result is a row of floats: this header, padded to a vector, then the weighted values.
enum { HIGHEST_SCORE = 0, WEIGHT_SUM = 1, WEIGHTED_VALUES = LANES };

INLINE int64_t partial_width(const Cache *cache) { return WEIGHTED_VALUES + cache->value_width; }

typedef struct {
    const Cache *cache;
    // Outside the pages that the queries see, these repeat the nearest that they do.
    const uint16_t *keys[SEGMENT_PAGES], *values[SEGMENT_PAGES];
    // Scoring prefetches the values and adding them prefetches these, so memory never idles.
    const uint16_t *next_keys[SEGMENT_PAGES];
} Segment;

typedef float Scores[SEGMENT_TOKENS];

INLINE void score_tile(int rows, Scores *scores, const float *queries, const Segment *segment,
                       Span tokens) {
    int64_t size = segment->cache->key_size;
    int64_t page = tokens.first / PAGE_TOKENS / tile_vectors(rows) * tile_vectors(rows);
    for (; page * PAGE_TOKENS < tokens.end; page += tile_vectors(rows)) {
        Tile tile;
        tile_clear(&tile, rows);
        for (int64_t i = 0; i < size; i++) {
            vec keys[TILE_VECTORS];
            UNROLL for (int v = 0; v < tile_vectors(rows); v++) {
                keys[v] = vec_load_bf16(segment->keys[page + v] + i * PAGE_TOKENS);
                prefetch_to_l2((uintptr_t)(segment->values[page + v] + i * PAGE_TOKENS));
            }
            tile_add(&tile, rows, queries + i, size, keys);
        }
        tile_store(&tile, rows, scores[0] + page * PAGE_TOKENS, SEGMENT_TOKENS);
    }
}

// Turns the scores of the visible tokens into weights, and starts the partial result.
static void weigh(float *partial, Scores scores, Span visible, const Cache *cache) {
    int64_t first = visible.first / LANES * LANES, end = round_up(visible.end, LANES);
    for (int64_t t = first; t < visible.first; t++) scores[t] = -INFINITY;
    for (int64_t t = visible.end; t < end; t++) scores[t] = -INFINITY;
    float highest = highest_of(scores + first, end - first);
    vec sum = vec_splat(0);
    for (int64_t t = first; t < end; t += LANES) {
        vec weights = vec_exp(vec_sub(vec_load(scores + t), vec_splat(highest)));
        vec_store(scores + t, weights);
        sum = vec_add(sum, weights);
    }
    partial[HIGHEST_SCORE] = highest;
    partial[WEIGHT_SUM] = vec_total(sum);
    memset(partial + WEIGHTED_VALUES, 0, cache->value_width * sizeof *partial);
}

// Accumulates the weighted values of the tokens [first, end) into `partials`.
INLINE void add_values_tile(int rows, float *partials, Scores *weights, const Segment *segment,
                            int64_t first, int64_t end) {
    const Cache *cache = segment->cache;
    int64_t width = cache->value_stride, stride = partial_width(cache);
    for (int64_t column = 0; column < cache->value_width; column += tile_vectors(rows) * LANES) {
        Tile tile;
        tile_load(&tile, rows, partials + WEIGHTED_VALUES + column, stride);
        for (int64_t t = first; t < end;) {
            int64_t page = t / PAGE_TOKENS, page_end = min(end, (page + 1) * PAGE_TOKENS);
            const uint16_t *value = segment->values[page] + t % PAGE_TOKENS * width + column;
            uintptr_t ahead = (uintptr_t)segment->next_keys[page] + column * PAGE_TOKENS * 2;
            for (; t < page_end; t++, value += width, ahead += tile_vectors(rows) * LANES * 2) {
                prefetch_to_l2(ahead);
                vec values[TILE_VECTORS];
                UNROLL for (int v = 0; v < tile_vectors(rows); v++)
                    values[v] = vec_load_bf16(value + v * LANES);
                tile_add(&tile, rows, weights[0] + t, SEGMENT_TOKENS, values);
            }
        }
        tile_store(&tile, rows, partials + WEIGHTED_VALUES + column, stride);
    }
}

static void add_values_row(float *partial, Scores *weights, const Segment *segment, int64_t first,
                           int64_t end) {
    if (first < end) add_values_tile(1, partial, weights, segment, first, end);
}

// Computes one segment's partial results for a tile of queries. Query r sees the segment's tokens
// visible[r]. No span is empty, and both their ends ascend.
static void attend_tile(int rows, float *partials, const float *queries, const Span *visible,
                        const Segment *segment) {
    _Alignas(64) Scores scores[TILE_ROWS];
    int64_t stride = partial_width(segment->cache);
    Span any = {visible[0].first, visible[rows - 1].end};
    Span shared = {visible[rows - 1].first, max(visible[rows - 1].first, visible[0].end)};
    WITH_CONSTANT_ROWS(score_tile, rows, scores, queries, segment, any);
    // Only the tokens that all see are added as a tile. A weight of 0 would not hide the others,
    // because 0 times NaN is NaN.
    for (int r = 0; r < rows; r++) {
        weigh(partials + r * stride, scores[r], visible[r], segment->cache);
        add_values_row(partials + r * stride, scores + r, segment, visible[r].first,
                       min(shared.first, visible[r].end));
    }
    WITH_CONSTANT_ROWS(add_values_tile, rows, partials, scores, segment, shared.first, shared.end);
    for (int r = 1; r < rows; r++)
        add_values_row(partials + r * stride, scores + r, segment, shared.end, visible[r].end);
}

static void merge_partial(float *total, const float *partial, const Cache *cache) {
    float before = total[HIGHEST_SCORE], added = partial[HIGHEST_SCORE];
    float highest = before > added ? before : added;
    float keep = scalar_exp(before - highest), take = scalar_exp(added - highest);
    total[HIGHEST_SCORE] = highest;
    total[WEIGHT_SUM] = fmaf(total[WEIGHT_SUM], keep, partial[WEIGHT_SUM] * take);
    for (int64_t i = WEIGHTED_VALUES; i < partial_width(cache); i += LANES) {
        vec taken = vec_mul(vec_load(partial + i), vec_splat(take));
        vec_store(total + i, vec_fma(vec_load(total + i), vec_splat(keep), taken));
    }
}
