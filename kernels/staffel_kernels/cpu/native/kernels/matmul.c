// Dense matmuls: cuts each into pieces.

#include "piece.h"

// With several heads, each has an equal share of the columns of x and out, and its own weights.
typedef struct {
    Rows out, x;
    const Panels *weights;
    int64_t head_count;
    const float *bias;  // may be NULL
    Activation activation;  // for swiglu
} Matmul;

typedef struct {
    const Matmul *call;
    const Activation *activation;
    int64_t piece_count;  // for each head and block of rows
} Plan;

static Error piece_task(const void *job, int64_t index) {
    const Plan *plan = job;
    const Matmul *call = plan->call;
    int64_t head = index / plan->piece_count % call->head_count;
    int64_t first_row = index / plan->piece_count / call->head_count * BLOCK_ROWS;
    int64_t output_count = call->out.width / call->head_count;
    Piece piece = {
        .weights = &call->weights[head],
        .first_panel = index % plan->piece_count,
        .piece_count = plan->piece_count,
        .row_count = min(BLOCK_ROWS, *call->x.count - first_row),
        .x = row_at(&call->x, first_row) + head * call->weights->input_count,
        .x_stride = call->x.width,
        .out = row_at(&call->out, first_row) + head * output_count,
        .out_stride = call->out.width,
        .output_count = output_count,
        .bias = call->bias,
        .activation = plan->activation,
    };
    if (is_int16(call->weights))  // which have only one head
        piece.x = (const InputGroup *)call->x.values + first_row, piece.x_stride = *call->x.count;
    KERNEL(matmul_piece)(&piece);
    return NULL;
}

static Error run_matmul(Pool *pool, const Matmul *call, const Activation *activation) {
    int64_t count = *call->x.count;
    if (!has_rows(&call->x, count) || !has_rows(&call->out, count)) return BAD_ROW_COUNT;
    Plan plan = {call, activation, piece_count(pool, call->weights, count)};
    int64_t block_count = divide_up(count, BLOCK_ROWS);
    return pool_run(pool, piece_task, &plan, block_count * call->head_count * plan.piece_count);
}

EXPORT Error KERNEL(linear)(Pool *pool, const void *arguments) {
    return run_matmul(pool, arguments, NULL);
}

EXPORT Error KERNEL(swiglu)(Pool *pool, const void *arguments) {
    return run_matmul(pool, arguments, &((const Matmul *)arguments)->activation);
}
