// The causal depthwise convolution of recurrent layers, and its SiLU. Each output is one FMA chain
// from the bias over the taps, oldest first. A task is a run of channels of one sequence.

#include "recurrent.h"
#include "vector/activations.h"
#include "vector/tile.h"

enum { TASK_CHANNELS = 512, PREFETCH_ROWS = 2 };

typedef struct {
    RecurrentStep step;
    Rows out, x;
    const float *weights;  // [tap, channel]
    const float *bias;
} Convolve;

// A task's last inputs, each at its position modulo CONV_TAPS.
typedef struct {
    _Alignas(64) float inputs[CONV_TAPS][TASK_CHANNELS];
    int64_t first_channel, width;
} Window;

INLINE float *input_at(Window *window, int64_t position) {
    return window->inputs[(position + CONV_TAPS) % CONV_TAPS];
}

// Inputs of the chunk's first block come from the ring, and earlier ones from the page before it.
static void load_history(Window *window, const RecurrentStep *step, const Chunk *chunk,
                         const float *ring) {
    int64_t block = chunk->start / PAGE_TOKENS, bytes = window->width * sizeof(float);
    float *page = page_after(&step->cache, chunk, block - 1);
    for (int64_t position = chunk->start - HISTORY_TOKENS; position < chunk->start; position++) {
        int64_t token = position - block * PAGE_TOKENS;
        if (position < 0) {
            memset(input_at(window, position), 0, bytes);
            continue;
        }
        const float *row = token < 0 ? history_in(page, step, token + HISTORY_TOKENS)
                                     : ring + token * channel_count(&step->cache);
        memcpy(input_at(window, position), row + window->first_channel, bytes);
    }
}

static void convolve_row(Window *window, const Convolve *call, int64_t row, int64_t position) {
    int64_t first = window->first_channel, width = window->width, stride = call->x.width;
    const float *x = row_at(&call->x, row) + first;
    const float *weights = call->weights + first, *bias = call->bias + first;
    float *out = row_at(&call->out, row) + first, *inputs[CONV_TAPS];
    UNROLL for (int tap = 0; tap < CONV_TAPS; tap++)
        inputs[tap] = input_at(window, position - HISTORY_TOKENS + tap);
    for (int64_t i = 0; i < width; i += LANES) {
        prefetch_to_l2((uintptr_t)(x + i) + PREFETCH_ROWS * stride * sizeof *x);
        prefetch_to_l2((uintptr_t)(out + i) + PREFETCH_ROWS * stride * sizeof *x);
        vec_store(inputs[HISTORY_TOKENS] + i, vec_load_some(x + i, width - i, 0));
        vec sum = vec_load_some(bias + i, width - i, 0);
        UNROLL for (int tap = 0; tap < CONV_TAPS; tap++) {
            vec weight = vec_load_some(weights + tap * stride + i, width - i, 0);
            sum = vec_fma(weight, vec_load_some(inputs[tap] + i, width - i, 0), sum);
        }
        vec_store_some(out + i, width - i, vec_silu(sum));
    }
}

static Error convolve_task(const void *job, int64_t index) {
    const Convolve *call = job;
    const RecurrentStep *step = &call->step;
    int64_t channels = call->x.width, run_count = divide_up(channels, TASK_CHANNELS);
    int64_t first = index % run_count * TASK_CHANNELS;
    Chunk chunk = chunk_of(&step->sequences, index / run_count);
    float *ring = rings_of(step, index / run_count).inputs;
    Window window;
    window.first_channel = first;
    window.width = min(TASK_CHANNELS, channels - first);
    int64_t bytes = window.width * sizeof(float);
    load_history(&window, step, &chunk, ring);
    for (int64_t position = chunk.start; position < chunk.end; position++) {
        convolve_row(&window, call, row_of(&chunk, position), position);
        if (position >= chunk.end - INPUT_RING)
            memcpy(ring + position % INPUT_RING * channels + first, input_at(&window, position),
                   bytes);
        if ((position + 1) % PAGE_TOKENS) continue;
        float *page = page_after(&step->cache, &chunk, position / PAGE_TOKENS);
        for (int token = 0; page && token < HISTORY_TOKENS; token++)
            memcpy(history_in(page, step, token) + first,
                   input_at(&window, position + 1 - HISTORY_TOKENS + token), bytes);
    }
    return NULL;
}

EXPORT Error KERNEL(convolve)(Pool *pool, const void *arguments) {
    const Convolve *call = arguments;
    int64_t count = *call->x.count;
    if (!has_rows(&call->x, count) || !has_rows(&call->out, count)) return BAD_ROW_COUNT;
    if (count == 0) return NULL;
    Error error = check_step(&call->step, count);
    int64_t task_count = *call->step.sequences.count * divide_up(call->x.width, TASK_CHANNELS);
    return error ? error : pool_run(pool, convolve_task, call, task_count);
}
