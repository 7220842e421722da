// Kernels that treat each row by itself: embedding look-up, RMS norms, rounding and gathering.

#include "piece.h"

// Fewer rows than this are not worth handing to another core.
enum { TASK_ROWS = 8, ROUNDING_ROWS = 32 };

typedef struct {
    Rows out;
    Panels weights;
    Indices token_ids;
    int64_t first_id, id_count;
    double scale;
} LookUp;

static void look_up_int16(const LookUp *call, float *out, int64_t index) {
    Format format = call->weights.format;
    int column = index % TILE_COLUMNS, half = column / LANES;
    for (int64_t i = 0; i < call->out.width; i += 2) {
        const uint8_t *group =
            int16_group_at(&call->weights, format, index / TILE_COLUMNS, i / GROUP_INPUTS);
        const uint8_t *row = group + SCALES_BYTES + i / 2 % GROUP_PAIRS * bytes_per_input(format);
        float scale = from_bits((uint32_t)((const uint16_t *)group)[column] << 16), pairs[LANES];
        vec_store(pairs, load_pairs(format, row, half));
        uint32_t pair = to_bits(pairs[column % LANES]);
        for (int64_t k = i; k < min(i + 2, call->out.width); k++, pair >>= 16)
            out[k] = (int16_t)pair * scale * (float)call->scale;
    }
}

static Error look_up_task(const void *job, int64_t row) {
    const LookUp *call = job;
    int64_t index = call->token_ids.values[row] - call->first_id;
    float *out = row_at(&call->out, row), lanes[LANES];
    if (index < 0 || index >= call->id_count) {
        memset(out, 0, call->out.width * sizeof *out);
        return NULL;
    }
    if (is_int16(&call->weights)) {
        look_up_int16(call, out, index);
        return NULL;
    }
    PanelReader reader = start_reading(&call->weights, index / TILE_COLUMNS);
    const void *panel = reader.next;
    int half = index % TILE_COLUMNS / LANES, lane = index % LANES;
    bool paired = call->weights.format == BF16_PAIRS, packed = call->weights.format == PACKED;
    for (int64_t i = 0; i < call->out.width; i++) {
        if (packed)
            vec_store(lanes, vec_word(unpack(&reader), half));
        else
            vec_store(lanes, load_weights(call->weights.format, panel, i >> paired, half * LANES));
        uint32_t bits = to_bits(lanes[lane]);
        out[i] = from_bits(!paired ? bits : i % 2 ? bits & 0xffff0000 : bits << 16);
        out[i] *= (float)call->scale;
    }
    return NULL;
}

EXPORT Error KERNEL(look_up)(Pool *pool, const void *arguments) {
    const LookUp *call = arguments;
    int64_t count = *call->out.count;
    if (!has_rows(&call->out, count) || count > call->token_ids.length) return BAD_ROW_COUNT;
    return pool_run(pool, look_up_task, call, count);
}

typedef struct {
    Rows out, residual;
    Rows delta;  // all zeros if there is none
    const float *weight;
    double eps, delta_scale, sum_scale;
} AddRmsNorm;

// `out` may be `x`.
static void rms_norm(float *out, const float *x, const float *weight, int64_t width, float eps) {
    float scale = 1 / sqrtf(sum_of_squares(x, width) / (float)width + eps);
    for (int64_t i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

static void add_rms_norm_row(const AddRmsNorm *call, int64_t row) {
    int64_t width = call->out.width;
    float *out = row_at(&call->out, row), *x = row_at(&call->residual, row);
    if (call->delta.count) {
        const float *delta = row_at(&call->delta, row);
        float delta_scale = (float)call->delta_scale, sum_scale = (float)call->sum_scale;
        for (int64_t i = 0; i < width; i++) x[i] = (x[i] + delta[i] * delta_scale) * sum_scale;
    }
    rms_norm(out, x, call->weight, width, (float)call->eps);
}

static Error add_rms_norm_task(const void *job, int64_t index) {
    const AddRmsNorm *call = job;
    int64_t end = min((index + 1) * TASK_ROWS, *call->out.count);
    for (int64_t row = index * TASK_ROWS; row < end; row++) add_rms_norm_row(call, row);
    return NULL;
}

EXPORT Error KERNEL(add_rms_norm)(Pool *pool, const void *arguments) {
    const AddRmsNorm *call = arguments;
    int64_t count = *call->out.count;
    if (!has_rows(&call->out, count) || !has_rows(&call->residual, count)) return BAD_ROW_COUNT;
    if (call->delta.count && !has_rows(&call->delta, count)) return BAD_ROW_COUNT;
    return pool_run(pool, add_rms_norm_task, call, divide_up(count, TASK_ROWS));
}

typedef struct {
    Rows x;
    const float *weights;  // [head, size]
    int64_t head_count, size;
    double eps;
} NormHeads;

static Error norm_heads_task(const void *job, int64_t index) {
    const NormHeads *call = job;
    int64_t end = min((index + 1) * TASK_ROWS, *call->x.count);
    for (int64_t row = index * TASK_ROWS; row < end; row++) {
        float *x = row_at(&call->x, row);
        for (int64_t i = 0; i < call->head_count * call->size; i += call->size)
            rms_norm(x + i, x + i, call->weights + i, call->size, (float)call->eps);
    }
    return NULL;
}

EXPORT Error KERNEL(norm_heads)(Pool *pool, const void *arguments) {
    const NormHeads *call = arguments;
    int64_t count = *call->x.count;
    if (!has_rows(&call->x, count)) return BAD_ROW_COUNT;
    return pool_run(pool, norm_heads_task, call, divide_up(count, TASK_ROWS));
}

typedef struct {
    Rows out, x;
    double scale;
} SumSquares;

static Error sum_squares_task(const void *job, int64_t index) {
    const SumSquares *call = job;
    int64_t end = min((index + 1) * TASK_ROWS, *call->x.count);
    for (int64_t row = index * TASK_ROWS; row < end; row++) {
        float sum = sum_of_squares(row_at(&call->x, row), call->x.width);
        call->out.values[row] = sum * (float)call->scale;
    }
    return NULL;
}

EXPORT Error KERNEL(sum_squares)(Pool *pool, const void *arguments) {
    const SumSquares *call = arguments;
    int64_t count = *call->x.count;
    if (!has_rows(&call->x, count) || !has_rows(&call->out, count)) return BAD_ROW_COUNT;
    return pool_run(pool, sum_squares_task, call, divide_up(count, TASK_ROWS));
}

typedef struct {
    Rows x, mean_squares;
    const float *weight;
    double eps;
} NormRows;

static Error norm_rows_task(const void *job, int64_t index) {
    const NormRows *call = job;
    int64_t end = min((index + 1) * TASK_ROWS, *call->x.count);
    for (int64_t row = index * TASK_ROWS; row < end; row++) {
        float *x = row_at(&call->x, row);
        float scale = 1 / sqrtf(call->mean_squares.values[row] + (float)call->eps);
        for (int64_t i = 0; i < call->x.width; i++) x[i] = x[i] * scale * call->weight[i];
    }
    return NULL;
}

EXPORT Error KERNEL(norm_rows)(Pool *pool, const void *arguments) {
    const NormRows *call = arguments;
    int64_t count = *call->x.count;
    if (!has_rows(&call->x, count) || !has_rows(&call->mean_squares, count)) return BAD_ROW_COUNT;
    return pool_run(pool, norm_rows_task, call, divide_up(count, TASK_ROWS));
}

typedef struct {
    Rows out, x;  // out holds the pairs of vector/pairs.h or of int16.h
    int64_t is_int16;
} RoundToPairs;

// An odd row's last pair ends in 0.
static void round_to_bf16(uint16_t *halves, const float *x, int64_t width) {
    if (width % 2) halves[width] = 0;
    for (int64_t i = 0; i < width; i++) halves[i] = to_bf16(x[i]);
}

static Error round_to_pairs_task(const void *job, int64_t index) {
    const RoundToPairs *call = job;
    int64_t end = min((index + 1) * ROUNDING_ROWS, *call->x.count);
    for (int64_t row = index * ROUNDING_ROWS; row < end; row++) {
        const float *x = row_at(&call->x, row);
        if (call->is_int16)
            KERNEL(round_row)((InputGroup *)call->out.values + row, *call->x.count, x, call->x.width);
        else
            round_to_bf16((uint16_t *)row_at(&call->out, row), x, call->x.width);
    }
    return NULL;
}

EXPORT Error KERNEL(round_to_pairs)(Pool *pool, const void *arguments) {
    const RoundToPairs *call = arguments;
    int64_t count = *call->x.count;
    if (!has_rows(&call->out, count) || !has_rows(&call->x, count)) return BAD_ROW_COUNT;
    return pool_run(pool, round_to_pairs_task, call, divide_up(count, ROUNDING_ROWS));
}

typedef struct {
    Rows out, x;
    Indices indices;
} GatherRows;

EXPORT Error KERNEL(gather_rows)(Pool *pool, const void *arguments) {
    (void)pool;
    const GatherRows *call = arguments;
    int64_t count = *call->out.count;
    if (!has_rows(&call->out, count)) return BAD_ROW_COUNT;
    if (!all_below(call->indices, count, call->x.capacity)) return "a row index is out of range";
    for (int64_t row = 0; row < count; row++) {
        const float *from = row_at(&call->x, call->indices.values[row]);
        memmove(row_at(&call->out, row), from, call->out.width * sizeof *from);
    }
    return NULL;
}
