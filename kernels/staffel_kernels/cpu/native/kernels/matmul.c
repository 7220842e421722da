// Dense matmuls: cuts each into tasks of one panel of weights times one block of rows.

#include "piece.h"

// With several heads, each has an equal share of the columns of x and out, and its own weights.
typedef struct {
    Rows out, x;
    const Panels *weights;
    int64_t head_count;
    const float *bias;  // may be NULL
    Activation activation;  // for swiglu
} Matmul;

static Piece piece_of(const Matmul *call, int64_t index) {
    int64_t panel_count = call->weights->panel_count;
    int64_t head = index / panel_count % call->head_count;
    int64_t first_row = index / panel_count / call->head_count * BLOCK_ROWS;
    int64_t output_count = call->out.width / call->head_count;
    return (Piece){
        .weights = &call->weights[head],
        .panel = index % panel_count,
        .row_count = min(BLOCK_ROWS, *call->x.count - first_row),
        .x = row_at(&call->x, first_row) + head * call->weights->input_count,
        .x_stride = call->x.width,
        .out = row_at(&call->out, first_row) + head * output_count,
        .out_stride = call->out.width,
        .output_count = output_count,
        .bias = call->bias,
    };
}

static Error linear_task(const void *job, int64_t index) {
    Piece piece = piece_of(job, index);
    KERNEL(linear_piece)(&piece);
    return NULL;
}

static Error swiglu_task(const void *job, int64_t index) {
    const Matmul *call = job;
    Piece piece = piece_of(call, index);
    KERNEL(swiglu_piece)(&piece, &call->activation);
    return NULL;
}

static Error run_matmul(Pool *pool, Task *task, const Matmul *call) {
    int64_t count = *call->x.count;
    if (!has_rows(&call->x, count) || !has_rows(&call->out, count)) return BAD_ROW_COUNT;
    int64_t panel_count = call->head_count * call->weights->panel_count;
    return pool_run(pool, task, call, divide_up(count, BLOCK_ROWS) * panel_count);
}

EXPORT Error KERNEL(linear)(Pool *pool, const void *arguments) {
    return run_matmul(pool, linear_task, arguments);
}

EXPORT Error KERNEL(swiglu)(Pool *pool, const void *arguments) {
    return run_matmul(pool, swiglu_task, arguments);
}
