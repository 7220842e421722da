// A work-stealing thread pool.
//
// Each thread is dealt a run of consecutive tasks, so that it streams through memory, and steals
// from the others when its own run is done. A kernel ends when its tasks have ended, not when
// every thread has shown up: a helper without a core delays nobody unless it is inside a task.

#include "pool.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "bell.h"
#include "kernel.h"

enum { MAX_THREADS = 256, CACHE_LINE_PAIR = 128 };

typedef struct {
    // The unclaimed tasks [first, end), as first << 32 | end, so that one exchange claims one.
    _Alignas(CACHE_LINE_PAIR) _Atomic uint64_t run;
    _Alignas(CACHE_LINE_PAIR) Bell bell;
    Pool *pool;
    pthread_t handle;
} Thread;

struct Pool {
    Thread threads[MAX_THREADS];  // the first is whoever calls pool_run
    atomic_int wanted_count;
    const volatile int32_t *busy_flags;  // of all the pools that share the cores; may be NULL
    int64_t flag_count;
    atomic_int dealt_count;
    int64_t task_count;  // these three are the caller's own
    int started_count, called_count;
    atomic_bool closing;
    // Read only while holding a claimed task, which keeps the next kernel from replacing them.
    Task *task;
    const void *job;
    _Atomic(Error) error;
    _Atomic int64_t unfinished_count;
};

// The owner takes from the front and thieves from the back, which keeps both sequential.
static bool claim(Thread *owner, bool from_front, int64_t *index) {
    uint64_t run = owner->run;
    for (;;) {
        uint32_t first = run >> 32, end = (uint32_t)run;
        if (first == end) return false;
        *index = from_front ? first : end - 1;
        uint64_t rest = from_front ? run + (UINT64_C(1) << 32) : run - 1;
        if (atomic_compare_exchange_weak(&owner->run, &run, rest)) return true;
    }
}

static void call_helpers(Pool *pool, int thread_count);

// Runs tasks until none is left to claim, or this thread's core is wanted elsewhere. Returns
// whether this thread ended the kernel.
static bool work(Pool *pool, int self) {
    int64_t done_count = 0, index;
    int dealt_count = pool->dealt_count;
    for (int offset = 0; offset < dealt_count; offset++) {
        Thread *owner = &pool->threads[(self + offset) % dealt_count];
        for (int share; self < (share = staffel_pool_thread_count(pool));) {
            if (!claim(owner, owner == &pool->threads[self], &index)) break;
            if (self == 0 && pool->busy_flags) call_helpers(pool, share);
            Error error = pool->task(pool->job, index);
            if (error) pool->error = error;
            done_count++;
        }
    }
    return done_count && atomic_fetch_sub(&pool->unfinished_count, done_count) == done_count;
}

static void *help(void *argument) {
    Thread *thread = argument;
    Pool *pool = thread->pool;
    while (!pool->closing) {
        if (work(pool, (int)(thread - pool->threads))) bell_ring(&pool->threads[0].bell);
        if (!pool->closing) bell_wait(&thread->bell);
    }
    return NULL;
}

static bool start_helper(Pool *pool) {
    Thread *thread = &pool->threads[pool->started_count];
    thread->pool = pool;
    bell_init(&thread->bell);
    // Helpers inherit a full mask, so that signals go to threads that can run Python's handlers.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    bool started = pthread_create(&thread->handle, NULL, help, thread) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!started) bell_destroy(&thread->bell);
    return started;
}

// Wakes those of the first `thread_count` threads that are not at work on this kernel.
static void call_helpers(Pool *pool, int thread_count) {
    thread_count = (int)min(thread_count, pool->task_count);
    while (pool->started_count < thread_count && start_helper(pool)) pool->started_count++;
    thread_count = (int)min(thread_count, pool->started_count);
    for (int i = pool->called_count; i < thread_count; i++) bell_ring(&pool->threads[i].bell);
    pool->called_count = thread_count;
}

static Error run_alone(Task *task, const void *job, int64_t task_count) {
    Error error = NULL;
    for (int64_t index = 0; index < task_count && !error; index++) error = task(job, index);
    return error;
}

Error pool_run(Pool *pool, Task *task, const void *job, int64_t task_count) {
    if (min(pool->wanted_count, task_count) <= 1 || task_count > UINT32_MAX)
        return run_alone(task, job, task_count);

    // A run whose thread cannot be started is stolen.
    int thread_count = (int)min(staffel_pool_thread_count(pool), task_count);
    pool->task = task;
    pool->job = job;
    pool->error = NULL;
    pool->unfinished_count = pool->task_count = task_count;
    pool->dealt_count = thread_count;
    pool->called_count = 1;
    for (int i = 0; i < thread_count; i++) {
        uint64_t first = task_count * i / thread_count, end = task_count * (i + 1) / thread_count;
        pool->threads[i].run = first << 32 | end;
    }
    call_helpers(pool, thread_count);
    if (!work(pool, 0)) bell_wait(&pool->threads[0].bell);
    return pool->error;
}

// This pool's share of the cores. It is read before every task, so a core is borrowed and given
// back within a kernel.
EXPORT int staffel_pool_thread_count(const Pool *pool) {
    int64_t busy_count = 0;
    for (int64_t i = 0; i < pool->flag_count; i++) busy_count += pool->busy_flags[i] != 0;
    return (int)max(1, pool->wanted_count / max(1, busy_count));
}

// Shares the cores with the pools behind these flags. Must be called before any kernel.
EXPORT void staffel_pool_share(Pool *pool, const int32_t *busy_flags, int64_t flag_count) {
    pool->busy_flags = busy_flags;
    pool->flag_count = flag_count;
}

// Sets the thread count, from any thread at any time. Surplus helpers stop after their current
// task, and new ones join by the next kernel.
EXPORT void staffel_pool_resize(Pool *pool, int64_t thread_count) {
    pool->wanted_count = (int)min(max(thread_count, 1), MAX_THREADS);
}

EXPORT Pool *staffel_pool_create(void) {
    Pool *pool = aligned_alloc(_Alignof(Pool), sizeof(Pool));
    if (!pool) return NULL;
    memset(pool, 0, sizeof(Pool));
    bell_init(&pool->threads[0].bell);
    pool->wanted_count = pool->started_count = 1;
    return pool;
}

EXPORT void staffel_pool_destroy(Pool *pool) {
    pool->closing = true;
    for (int i = 1; i < pool->started_count; i++) {
        bell_ring(&pool->threads[i].bell);
        pthread_join(pool->threads[i].handle, NULL);
    }
    for (int i = 0; i < pool->started_count; i++) bell_destroy(&pool->threads[i].bell);
    free(pool);
}
