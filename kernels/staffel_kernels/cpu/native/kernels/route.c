// The MoE router: each row's top-k experts, by the rules of `Routing` in interface/shapes.py.

#include <float.h>
#include <stdlib.h>

#include "vector/exp_log.h"

enum { TASK_ROWS = 16 };

typedef struct {
    int32_t *topk_ids;  // [row, top k]
    float *topk_weights;
    Rows logits;
    const float *bias, *scales;  // either may be NULL
    int64_t top_k, is_sigmoid, normalise;
    double scale;
    int64_t group_count, top_k_groups;
} Route;

// Applies the sigmoid or the softmax. `scores` has room for whole vectors.
static void score(float *scores, const float *logits, int64_t count, bool is_sigmoid) {
    vec highest = vec_splat(highest_of(logits, count)), sum = vec_splat(0), one = vec_splat(1);
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = vec_load_some(logits + i, count - i, -INFINITY);
        vec part = is_sigmoid ? vec_div(one, vec_add(one, vec_exp(vec_sub(vec_splat(0), x))))
                              : vec_exp(vec_sub(x, highest));
        vec_store(scores + i, part);
        sum = vec_add(sum, part);
    }
    float total = is_sigmoid ? 1 : vec_total(sum);
    for (int64_t i = 0; i < count; i++) scores[i] /= total;
}

// Clamps a score to -FLT_MAX. Only ruled-out experts are lower, so NaNs still give distinct ones.
static float as_finite(float value) { return value > -FLT_MAX ? value : -FLT_MAX; }

static int64_t best_of(const float *biased_scores, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        if (biased_scores[i] > biased_scores[best]) best = i;
    return best;
}

static float sum_of_two_best(float *biased_scores, int64_t count) {
    int64_t best = best_of(biased_scores, count);
    float first = biased_scores[best];
    biased_scores[best] = -INFINITY;
    float second = biased_scores[best_of(biased_scores, count)];
    biased_scores[best] = first;
    return as_finite(first + second);
}

static void rule_out_groups(float *biased_scores, float *group_scores, const Route *call) {
    int64_t size = call->logits.width / call->group_count;
    for (int64_t group = 0; group < call->group_count; group++)
        group_scores[group] = sum_of_two_best(biased_scores + group * size, size);
    for (int64_t i = 0; i < call->top_k_groups; i++)
        group_scores[best_of(group_scores, call->group_count)] = -INFINITY;
    for (int64_t i = 0; i < call->logits.width; i++)
        if (group_scores[i / size] != -INFINITY) biased_scores[i] = -INFINITY;
}

static void route_row(const Route *call, int64_t row, float *scores, float *biased_scores) {
    int64_t count = call->logits.width;
    score(scores, row_at(&call->logits, row), count, call->is_sigmoid);
    for (int64_t i = 0; i < count; i++)
        biased_scores[i] = as_finite(scores[i] + (call->bias ? call->bias[i] : 0));
    if (call->group_count > 1) rule_out_groups(biased_scores, biased_scores + count, call);
    int32_t *topk_ids = call->topk_ids + row * call->top_k;
    float *topk_weights = call->topk_weights + row * call->top_k, sum = 0;
    for (int64_t i = 0; i < call->top_k; i++) {
        topk_ids[i] = (int32_t)best_of(biased_scores, count);
        biased_scores[topk_ids[i]] = -INFINITY;
        sum += topk_weights[i] = scores[topk_ids[i]];
    }
    float divisor = call->normalise ? sum + 1e-20f : 1;
    for (int64_t i = 0; i < call->top_k; i++)
        topk_weights[i] = topk_weights[i] / divisor * (float)call->scale;
    for (int64_t i = 0; call->scales && i < call->top_k; i++)
        topk_weights[i] *= call->scales[topk_ids[i]];
}

static Error route_task(const void *job, int64_t index) {
    const Route *call = job;
    int64_t padded = round_up(call->logits.width, LANES);
    float *scratch = malloc((2 * padded + call->group_count) * sizeof *scratch);
    if (!scratch) return OUT_OF_MEMORY;
    int64_t end = min((index + 1) * TASK_ROWS, *call->logits.count);
    for (int64_t row = index * TASK_ROWS; row < end; row++)
        route_row(call, row, scratch, scratch + padded);
    free(scratch);
    return NULL;
}

EXPORT Error KERNEL(route)(Pool *pool, const void *arguments) {
    const Route *call = arguments;
    int64_t count = *call->logits.count;
    if (!has_rows(&call->logits, count)) return BAD_ROW_COUNT;
    return pool_run(pool, route_task, call, divide_up(count, TASK_ROWS));
}
