// Loops that only multiply-add, or only read memory, to measure the machine's roofline.

#include "vector/tile.h"

enum { CHAINS = TILE_ROWS, STREAMS = 4, READ_AHEAD_BYTES = 512 };

typedef struct {
    int64_t task_count, floats_per_task;
    const float *memory;  // for reading: task_count * floats_per_task floats
    float *results;       // one for each task, so that no loop can be optimised away
} Load;

// floats_per_task counts multiply-adds here.
static Error multiply_task(const void *job, int64_t index) {
    const Load *load = job;
    vec chains[CHAINS], factor = vec_splat(0.5f + load->results[index] * 1e-9f);
    // Every lane starts differently. The compiler would compute equal registers only once.
    float starts[CHAINS * LANES];
    for (int i = 0; i < CHAINS * LANES; i++) starts[i] = i;
    UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = vec_load(starts + c * LANES);
    for (int64_t done = 0; done < load->floats_per_task; done += CHAINS * LANES)
        UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = vec_fma(factor, factor, chains[c]);
    UNROLL for (int c = 1; c < CHAINS; c++) chains[0] = vec_add(chains[0], chains[c]);
    load->results[index] = vec_total(chains[0]);
    return NULL;
}

// A core reads several streams faster than one. floats_per_task is a multiple of STREAMS * LANES.
static Error read_task(const void *job, int64_t index) {
    const Load *load = job;
    const float *from = load->memory + index * load->floats_per_task;
    int64_t length = load->floats_per_task / STREAMS;
    vec sums[STREAMS] = {0};
    for (int64_t i = 0; i < length; i += LANES) {
        UNROLL for (int s = 0; s < STREAMS; s++) {
            prefetch_to_l1((uintptr_t)(from + s * length + i) + READ_AHEAD_BYTES);
            sums[s] = vec_add(sums[s], vec_load(from + s * length + i));
        }
    }
    UNROLL for (int s = 1; s < STREAMS; s++) sums[0] = vec_add(sums[0], sums[s]);
    load->results[index] = vec_total(sums[0]);
    return NULL;
}

EXPORT Error KERNEL(only_multiply)(Pool *pool, const void *arguments) {
    return pool_run(pool, multiply_task, arguments, ((const Load *)arguments)->task_count);
}

EXPORT Error KERNEL(only_read)(Pool *pool, const void *arguments) {
    return pool_run(pool, read_task, arguments, ((const Load *)arguments)->task_count);
}
