// Sets a thread's time slice. Python has no binding for this call.

#include "kernel.h"

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

// Linux's struct sched_attr.
typedef struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t niceness;
    uint32_t priority;
    uint64_t runtime, deadline, period;
} Scheduling;
#endif

// It applies to the calling thread and those that it starts. Only Linux 6.12 and later heed it.
EXPORT void staffel_set_time_slice(int64_t nanoseconds) {
#if defined(__linux__)
    Scheduling scheduling;
    if (syscall(SYS_sched_getattr, 0, &scheduling, sizeof scheduling, 0)) return;
    scheduling.runtime = nanoseconds;
    syscall(SYS_sched_setattr, 0, &scheduling, 0);
#else
    (void)nanoseconds;
#endif
}
