"""Measures this machine's roofline: its peak FLOP/s and memory bandwidth."""

import time

import torch
from torch import Tensor

from staffel_kernels.cpu.launcher import Launcher
from staffel_kernels.cpu.memory import reserve

_MEMORY_BYTES = 1 << 30  # far beyond any cache
_MULTIPLY_ADDS = 15 << 28  # for each thread; a whole number of rounds in every build of the kernel
_TASKS_PER_THREAD = 64
_TRIALS = 5


class LimitMeter:
    """Reports the best of several trials, since too low a limit would flatter the kernels."""

    def __init__(self, thread_count: int) -> None:
        self._launcher = Launcher(None)
        self._launcher.set_thread_count(thread_count)
        self._task_count = thread_count * _TASKS_PER_THREAD
        # Pages that were never written would all be one page of zeros.
        self._memory = reserve(_MEMORY_BYTES, huge_pages=True).view(torch.float32)
        self._memory.numpy().fill(1)

    def flops(self) -> float:
        return 2 * self._best_rate("only_multiply", _MULTIPLY_ADDS // _TASKS_PER_THREAD, None)

    def read_bytes_per_second(self) -> float:
        floats_per_task = len(self._memory) // self._task_count // 64 * 64
        return 4 * self._best_rate("only_read", floats_per_task, self._memory)

    def _best_rate(self, kernel: str, floats_per_task: int, memory: Tensor | None) -> float:
        def seconds() -> float:
            results = torch.zeros(self._task_count)
            started = time.perf_counter()
            self._launcher.run_now(
                kernel,
                task_count=self._task_count,
                floats_per_task=floats_per_task,
                memory=memory,
                results=results,
            )
            return time.perf_counter() - started

        return self._task_count * floats_per_task / min(seconds() for _ in range(_TRIALS))
