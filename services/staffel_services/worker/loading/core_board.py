"""Lets the workers of one host see which of them are busy, so that those can split its cores."""

import fcntl
import mmap
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

from staffel.errors import StartupError
from staffel_kernels.cpu.library import set_time_slice

_PREFILL_NICENESS = 5
_PREFILL_SLICE_SECONDS = 0.012  # Linux's default is at most 3 ms

_FLAG_BYTES = 4
_IDLE, _BUSY, _BUSY_WITH_PREFILL = range(3)
# Beside a busy prefill worker, tokens come this many median steps apart. A step on half of the
# cores takes about 1.6 times as long, so the latency is about 2.1 times the quiet one.
_LENDING_PERIOD = 1.3
_MAX_STRETCH = 1.6  # of one step, since the median lags when the batch shrinks
_MEDIAN_STEPS = 256


def yield_to_streams() -> None:
    """Let other work preempt this thread and those that it starts, without starving them.

    Niceness only lowers a thread's share. Linux still lets it end its time slice, which delays
    tokens by milliseconds, unless the thread that wakes has a shorter slice.
    """
    os.nice(_PREFILL_NICENESS)
    set_time_slice(_PREFILL_SLICE_SECONDS)


class CoreBoard:
    """A shared file with an int32 for each worker: 0 unless it is computing.

    A worker owns a flag by a lock on it, so the others can tell when it has died.
    """

    def __init__(self, path: Path, is_prefill: bool = False) -> None:
        self._busy = _BUSY_WITH_PREFILL if is_prefill else _BUSY
        try:
            self._file = path.open("r+b")
            self.flags = memoryview(mmap.mmap(self._file.fileno(), 0)).cast("i")
        except (OSError, ValueError, TypeError) as error:
            raise StartupError(f"cannot use {path} as --core-board: {error}") from None
        self._own = self._claim(path)
        self.set_busy(False)

    def set_busy(self, is_busy: bool) -> None:
        self.flags[self._own] = self._busy if is_busy else _IDLE
        if is_busy:
            self._clear_dead_flags()

    @property
    def is_prefill_busy(self) -> bool:
        return _BUSY_WITH_PREFILL in self.flags

    def _clear_dead_flags(self) -> None:
        for index, flag in enumerate(self.flags):
            if flag != _IDLE and index != self._own:
                with suppress(OSError):  # its owner is alive
                    os.lseek(self._file.fileno(), index * _FLAG_BYTES, os.SEEK_SET)
                    os.lockf(self._file.fileno(), os.F_TEST, _FLAG_BYTES)
                    self.flags[index] = _IDLE

    def _claim(self, path: Path) -> int:
        for index in range(len(self.flags)):
            with suppress(OSError):
                exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
                fcntl.lockf(self._file, exclusive, _FLAG_BYTES, index * _FLAG_BYTES)
                return index
        raise StartupError(f"--core-board {path} has no room for another worker")


class CoreLender:
    """Has a decode worker lend its cores between steps, while a prefill worker is busy.

    A step's tokens are held back until one period after the last step's. A slow step thus shortens
    the loan, and lengthens neither its own inter-token latency nor the later ones.
    """

    def __init__(
        self,
        board: CoreBoard,
        inter_token_seconds: float,
        sleep: Callable[[float], None] = time.sleep,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._board, self._target_seconds = board, inter_token_seconds
        self._sleep, self._clock = sleep, clock
        self._step_seconds = deque[float](maxlen=_MEDIAN_STEPS)  # beside a busy prefill worker
        self._released_at = clock()

    def after_step(self, seconds: float) -> None:
        if self._board.is_prefill_busy:
            self._step_seconds.append(seconds)
            usual = _LENDING_PERIOD * median(self._step_seconds)
            period = min(usual, _MAX_STRETCH * seconds, self._target_seconds)
            if (loan := self._released_at + period - self._clock()) > 0:
                self._board.set_busy(False)
                self._sleep(loan)
        self._released_at = self._clock()
