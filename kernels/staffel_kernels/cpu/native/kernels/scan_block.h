// The inner loops of the recurrent scan: one block of 16 tokens, in the chunked form. S is the
// state before the block, G the running sum of log decays within it, and D[t][j] exp(G[t] - G[j]).
//
//   delta   u[t] = beta[t] (v[t] - exp(G[t]) k[t] S - sum over j < t of D[t][j] (k[t] . k[j]) u[j])
//   mamba2  u[t] = step[t] v[t]
//   out[t]       = exp(G[t]) q[t] S + sum over j <= t of D[t][j] (q[t] . k[j]) u[j]
//   the next S   = exp(G[15]) S + sum over j of D[15][j] outer(k[j], u[j])
//
// Every sum has a fixed order, and no token's sums touch a later token. So a token has the same
// bits whether the block's earlier tokens came in the same chunk or not.
#pragma once

#include "vector/activations.h"
#include "vector/tile.h"

_Static_assert((int)PAGE_TOKENS == (int)LANES, "one vector has a lane for each token of a block");

typedef struct {
    bool is_delta;
    int64_t key_size;
    int64_t key_stride, value_stride;  // the sizes, padded with zeros to whole vectors and tiles
    Span fresh;                        // the block's tokens that are in this chunk

    // Shared by the heads of a key head.
    float *queries_and_keys;                     // [token, query or key, key stride]
    float query_dots[PAGE_TOKENS][PAGE_TOKENS];  // q[t] . k[j]
    float key_dots[PAGE_TOKENS][PAGE_TOKENS];    // k[t] . k[j]

    // Of the head in hand.
    float log_decays[PAGE_TOKENS];  // G
    float strengths[PAGE_TOKENS];   // beta, or Mamba-2's step
    float *updates;                 // [token, value stride]: u, which starts as v
    float *reads;                   // [token, query or key, value stride]: q S and k S
} Block;

INLINE float *query_at(const Block *block, int64_t token) {
    return block->queries_and_keys + 2 * token * block->key_stride;
}

INLINE float *key_at(const Block *block, int64_t token) {
    return query_at(block, token) + block->key_stride;
}

INLINE float *update_at(const Block *block, int64_t token) {
    return block->updates + token * block->value_stride;
}

// Holds q S, and after `solve_token` the token's output.
INLINE float *output_at(const Block *block, int64_t token) {
    return block->reads + 2 * token * block->value_stride;
}

// exp, but never below 2e-22. Smaller factors would make subnormal products, which are very slow.
INLINE vec vec_decay(vec log_decay) { return vec_exp(vec_max(vec_splat(-50), log_decay)); }

static void find_dots(Block *block) {
    for (int64_t t = block->fresh.first; t < block->fresh.end; t++) {
        const float *query = query_at(block, t), *key = key_at(block, t);
        for (int64_t j = 0; j <= t; j++) {
            const float *earlier = key_at(block, j);
            vec with_query = vec_splat(0), with_key = vec_splat(0);
            for (int64_t i = 0; i < block->key_stride; i += LANES) {
                vec part = vec_load(earlier + i);
                with_query = vec_fma(vec_load(query + i), part, with_query);
                with_key = vec_fma(vec_load(key + i), part, with_key);
            }
            block->query_dots[t][j] = vec_total(with_query);
            block->key_dots[t][j] = vec_total(with_key);
        }
    }
}

// `spacing` is 1 to take queries and keys, or 2 to take queries alone.
INLINE void read_tile(int rows, const Block *block, int64_t row, int64_t spacing,
                      const float *state, bool prefetches) {
    uintptr_t ahead = (uintptr_t)(state + block->key_size * block->value_stride);
    int64_t width = block->value_stride, stride = spacing * block->key_stride;
    const float *x = block->queries_and_keys + row * block->key_stride;
    for (int64_t column = 0; column < width; column += tile_vectors(rows) * LANES) {
        Tile tile;
        tile_clear(&tile, rows);
        for (int64_t i = 0; i < block->key_size; i++) {
            vec entries[TILE_VECTORS];
            UNROLL for (int v = 0; v < tile_vectors(rows); v++, ahead += CACHE_LINE_BYTES) {
                entries[v] = vec_load(state + i * width + column + v * LANES);
                if (prefetches) prefetch_to_l2(ahead);
            }
            tile_add(&tile, rows, x + i, stride, entries);
        }
        tile_store(&tile, rows, block->reads + row * width + column, spacing * width);
    }
}

// Computes q S and k S. With `prefetches`, the first pass also fetches the matrix after `state`.
static void read_state(const Block *block, const float *state, bool prefetches) {
    int64_t spacing = block->is_delta ? 1 : 2, end = 2 * block->fresh.end;
    for (int64_t row = 2 * block->fresh.first, rows; row < end; row += rows * spacing) {
        rows = tile_height((end - row) / spacing);
        if (prefetches) {
            WITH_CONSTANT_ROWS(read_tile, rows, block, row, spacing, state, true);
        } else {
            WITH_CONSTANT_ROWS(read_tile, rows, block, row, spacing, state, false);
        }
        prefetches = false;
    }
}

// Turns the token's v into u, and its q S into its output, to which it adds `skip` times v.
INLINE void solve_token(bool is_delta, const Block *block, int64_t t, float skip) {
    vec log_decay = vec_splat(block->log_decays[t]), decay = vec_decay(log_decay);
    vec decays = vec_decay(vec_min(vec_splat(0), vec_sub(log_decay, vec_load(block->log_decays))));
    vec minus_decay = vec_sub(vec_splat(0), decay), strength = vec_splat(block->strengths[t]);
    float to_output[LANES], to_update[LANES];
    vec_store(to_output, vec_mul(decays, vec_load(block->query_dots[t])));
    vec_store(to_update, vec_sub(vec_splat(0), vec_mul(decays, vec_load(block->key_dots[t]))));
    int64_t width = block->value_stride;
    float *output = output_at(block, t), *update = update_at(block, t);
    for (int64_t column = 0; column < width; column += TILE_COLUMNS) {
        vec outputs[TILE_VECTORS], updates[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            const float *read = output + column + v * LANES;
            outputs[v] = vec_mul(decay, vec_load(read));
            updates[v] = vec_load(update + column + v * LANES);
            if (is_delta)
                updates[v] = vec_fma(minus_decay, vec_load(read + width), updates[v]);
            else
                outputs[v] = vec_fma(vec_splat(skip), updates[v], outputs[v]);
        }
        for (int64_t j = 0; j < t; j++) {
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                vec earlier = vec_load(block->updates + j * width + column + v * LANES);
                outputs[v] = vec_fma(vec_splat(to_output[j]), earlier, outputs[v]);
                if (is_delta) updates[v] = vec_fma(vec_splat(to_update[j]), earlier, updates[v]);
            }
        }
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            vec own = vec_mul(strength, updates[v]);
            vec_store(update + column + v * LANES, own);
            outputs[v] = vec_fma(vec_splat(to_output[t]), own, outputs[v]);
            vec_store(output + column + v * LANES, outputs[v]);
        }
    }
}

static void solve_tokens(const Block *block, float skip) {
    for (int64_t t = block->fresh.first; t < block->fresh.end; t++) {
        if (block->is_delta)
            solve_token(true, block, t, skip);
        else
            solve_token(false, block, t, skip);
    }
}

// Some columns of the next block's rows, [address, end) in the first. The processor's own
// prefetcher does not follow rows that lie so far apart.
typedef struct {
    uintptr_t address, end, row_bytes;
} Stripe;

enum { STRIPE_COUNT = 4 };  // the outputs, values, keys and queries

// Takes one cache line's width off the stripes. Once they are used up, its rows are all one.
INLINE Stripe take_line(Stripe *stripes) {
    Stripe *stripe = stripes;
    while (stripe->address >= stripe->end && stripe < stripes + STRIPE_COUNT - 1) stripe++;
    Stripe line = *stripe;
    if (stripe->address >= stripe->end)
        line.row_bytes = 0;
    else
        stripe->address += CACHE_LINE_BYTES;
    return line;
}

INLINE void advance_tile(int rows, float *next, const float *state, const Block *block, int64_t row,
                         float decay, Stripe *upcoming) {
    int64_t width = block->value_stride, stride = 2 * block->key_stride;
    const float *keys = key_at(block, 0) + row, *all_updates = block->updates;
    for (int64_t column = 0; column < width; column += tile_vectors(rows) * LANES) {
        Tile tile;
        tile_load(&tile, rows, state + row * width + column, width);
        EACH_SUM(rows) tile.sums[r][v] = vec_mul(tile.sums[r][v], vec_splat(decay));
        Stripe line = take_line(upcoming);
        ROLLED for (int64_t j = 0; j < PAGE_TOKENS; j++) {
            prefetch_to_l2(line.address + j * line.row_bytes);
            vec updates[TILE_VECTORS];
            UNROLL for (int v = 0; v < tile_vectors(rows); v++)
                updates[v] = vec_load(all_updates + j * width + column + v * LANES);
            tile_add(&tile, rows, keys + j * stride, 1, updates);
        }
        tile_store(&tile, rows, next + row * width + column, width);
    }
}

// Writes the state after a whole block, and overwrites the updates. `next` may be `state`.
// Meanwhile it prefetches the stripes.
static void advance_state(float *next, const float *state, const Block *block, Stripe *upcoming) {
    vec last = vec_splat(block->log_decays[PAGE_TOKENS - 1]);
    float decays[LANES], decay = vec_first(vec_decay(last));
    vec_store(decays, vec_decay(vec_sub(last, vec_load(block->log_decays))));
    for (int j = 0; j < PAGE_TOKENS; j++) {
        float *update = update_at(block, j);
        for (int64_t i = 0; i < block->value_stride; i += LANES)
            vec_store(update + i, vec_mul(vec_load(update + i), vec_splat(decays[j])));
    }
    for (int64_t row = 0, rows; row < block->key_size; row += rows) {
        rows = tile_height(block->key_size - row);
        WITH_CONSTANT_ROWS(advance_tile, rows, next, state, block, row, decay, upcoming);
    }
}
