// MoE experts as grouped matmuls: rows are sorted by expert, so that each expert's weights are read
// once. A row's outputs are then summed in its top-k order, so the sort never changes a bit.
// A choice is one row's pick of one expert.

#include <stdlib.h>

#include "piece.h"

enum { TASK_ROWS = 8, ELSEWHERE = -1 };

typedef struct {
    Panels gate_up, down;
    const float *gate_up_bias, *down_bias;  // may be NULL
} Expert;

typedef struct {
    Rows out, x;
    const int32_t *topk_ids;  // [row, top k]
    const float *topk_weights;
    int64_t top_k;
    const Expert *experts;
    int64_t first_expert, expert_count, mlp_size, add;
    Activation activation;
    // A row for each choice, in sorted order. `sorted` holds the inputs, and later the outputs.
    float *sorted, *gated;
    float *rounded;  // either of these, for experts with int16 weights
    int64_t rounded_width;  // 0 if there are none
} Moe;

typedef struct {
    const Expert *expert;
    int64_t first_place, row_count;
} RowBlock;

typedef struct {
    const Moe *call;
    int64_t *places;  // [row, top k]: the choice's row in sorted order, or ELSEWHERE
    RowBlock *blocks;
    int64_t block_count;
    int64_t gate_up_pieces, down_pieces;  // for each block
} Plan;

static int64_t held_expert(const Moe *call, int64_t choice) {
    int64_t expert = call->topk_ids[choice] - call->first_expert;
    return 0 <= expert && expert < call->expert_count ? expert : ELSEWHERE;
}

// Counting sort of the choices by expert. `next` is scratch space, with a zero for each expert.
static void sort_choices(Plan *plan, int64_t *next, int64_t choice_count) {
    const Moe *call = plan->call;
    for (int64_t choice = 0; choice < choice_count; choice++)
        if (held_expert(call, choice) != ELSEWHERE) next[held_expert(call, choice)]++;
    for (int64_t expert = 0, place = 0; expert < call->expert_count; expert++) {
        int64_t end = place + next[expert];
        next[expert] = place;
        for (int64_t rows; place < end; place += rows) {
            rows = min(BLOCK_ROWS, end - place);
            plan->blocks[plan->block_count++] = (RowBlock){&call->experts[expert], place, rows};
        }
    }
    for (int64_t choice = 0; choice < choice_count; choice++) {
        int64_t expert = held_expert(call, choice);
        plan->places[choice] = expert == ELSEWHERE ? ELSEWHERE : next[expert]++;
    }
}

// Cuts all the blocks as suits one of the mean height. In a batch, most experts still get few rows.
static void cut_into_pieces(const Pool *pool, Plan *plan) {
    int64_t rows = 0;
    for (int64_t i = 0; i < plan->block_count; i++) rows += plan->blocks[i].row_count;
    rows /= max(1, plan->block_count);
    plan->gate_up_pieces = piece_count(pool, &plan->call->experts->gate_up, rows);
    plan->down_pieces = piece_count(pool, &plan->call->experts->down, rows);
}

static Error spread_task(const void *job, int64_t index) {
    const Plan *plan = job;
    const Moe *call = plan->call;
    int64_t width = call->x.width, end = min((index + 1) * TASK_ROWS, *call->x.count);
    for (int64_t row = index * TASK_ROWS; row < end; row++) {
        const int64_t *places = plan->places + row * call->top_k;
        for (int64_t i = 0; i < call->top_k; i++)
            if (places[i] != ELSEWHERE)
                memcpy(call->sorted + places[i] * width, row_at(&call->x, row), width * sizeof(float));
    }
    return NULL;
}

INLINE InputGroup *rounded_rows(const Moe *call, const RowBlock *block) {
    return (InputGroup *)(call->rounded + block->first_place * call->rounded_width);
}

static void round_block(const Moe *call, const RowBlock *block, const float *x, int64_t width) {
    for (int64_t row = 0; row < block->row_count; row++)
        KERNEL(round_row)(rounded_rows(call, block) + row, block->row_count,
                          x + (block->first_place + row) * width, width);
}

static Error round_inputs_task(const void *job, int64_t index) {
    const Moe *call = ((const Plan *)job)->call;
    const RowBlock *block = &((const Plan *)job)->blocks[index];
    if (is_int16(&block->expert->gate_up)) round_block(call, block, call->sorted, call->x.width);
    return NULL;
}

static Error round_gated_task(const void *job, int64_t index) {
    const Moe *call = ((const Plan *)job)->call;
    const RowBlock *block = &((const Plan *)job)->blocks[index];
    if (is_int16(&block->expert->down)) round_block(call, block, call->gated, call->mlp_size);
    return NULL;
}

static Piece piece_of(const Moe *call, const RowBlock *block, const Panels *weights, int64_t index,
                      int64_t count, const float *x, float *out, int64_t output_count) {
    Piece piece = {
        .weights = weights,
        .first_panel = index % count,
        .piece_count = count,
        .row_count = block->row_count,
        .x = x + block->first_place * weights->input_count,
        .x_stride = weights->input_count,
        .out = out + block->first_place * output_count,
        .out_stride = output_count,
        .output_count = output_count,
    };
    if (is_int16(weights)) piece.x = rounded_rows(call, block), piece.x_stride = block->row_count;
    return piece;
}

static Error gate_up_task(const void *job, int64_t index) {
    const Plan *plan = job;
    const Moe *call = plan->call;
    const RowBlock *block = &plan->blocks[index / plan->gate_up_pieces];
    Piece piece = piece_of(call, block, &block->expert->gate_up, index, plan->gate_up_pieces,
                           call->sorted, call->gated, call->mlp_size);
    piece.bias = block->expert->gate_up_bias;
    piece.activation = &call->activation;
    KERNEL(matmul_piece)(&piece);
    return NULL;
}

static Error down_task(const void *job, int64_t index) {
    const Plan *plan = job;
    const Moe *call = plan->call;
    const RowBlock *block = &plan->blocks[index / plan->down_pieces];
    Piece piece = piece_of(call, block, &block->expert->down, index, plan->down_pieces,
                           call->gated, call->sorted, call->out.width);
    piece.bias = block->expert->down_bias;
    KERNEL(matmul_piece)(&piece);
    return NULL;
}

static Error combine_task(const void *job, int64_t index) {
    const Plan *plan = job;
    const Moe *call = plan->call;
    int64_t width = call->out.width, end = min((index + 1) * TASK_ROWS, *call->x.count);
    for (int64_t row = index * TASK_ROWS; row < end; row++) {
        float *out = row_at(&call->out, row);
        if (!call->add) memset(out, 0, width * sizeof *out);
        int64_t first = row * call->top_k;
        for (int64_t choice = first; choice < first + call->top_k; choice++) {
            if (plan->places[choice] == ELSEWHERE) continue;
            const float *part = call->sorted + plan->places[choice] * width;
            float weight = call->topk_weights[choice];
            for (int64_t i = 0; i < width; i++) out[i] += part[i] * weight;
        }
    }
    return NULL;
}

static Error run_plan(Pool *pool, const Plan *plan) {
    int64_t row_tasks = divide_up(*plan->call->x.count, TASK_ROWS), blocks = plan->block_count;
    int64_t rounding_tasks = plan->call->rounded_width ? blocks : 0;
    Error error = pool_run(pool, spread_task, plan, row_tasks);
    if (!error) error = pool_run(pool, round_inputs_task, plan, rounding_tasks);
    if (!error) error = pool_run(pool, gate_up_task, plan, blocks * plan->gate_up_pieces);
    if (!error) error = pool_run(pool, round_gated_task, plan, rounding_tasks);
    if (!error) error = pool_run(pool, down_task, plan, blocks * plan->down_pieces);
    return error ? error : pool_run(pool, combine_task, plan, row_tasks);
}

EXPORT Error KERNEL(experts)(Pool *pool, const void *arguments) {
    const Moe *call = arguments;
    int64_t count = *call->x.count, choice_count = count * call->top_k;
    if (!has_rows(&call->x, count) || !has_rows(&call->out, count)) return BAD_ROW_COUNT;
    Plan plan = {
        .call = call,
        .places = calloc(choice_count + call->expert_count, sizeof *plan.places),
        .blocks = malloc((call->expert_count + choice_count / BLOCK_ROWS) * sizeof *plan.blocks),
    };
    Error error = OUT_OF_MEMORY;
    if (plan.places && plan.blocks) {
        sort_choices(&plan, plan.places + choice_count, choice_count);
        cut_into_pieces(pool, &plan);
        error = run_plan(pool, &plan);
    }
    free(plan.places);
    free(plan.blocks);
    return error;
}
