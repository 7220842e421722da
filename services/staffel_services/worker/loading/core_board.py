"""Lets the workers of one host see which of them are busy, so that those can split its cores."""

import fcntl
import mmap
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from staffel.errors import StartupError

# The other services then interrupt the prefill worker, and not the streams.
PREFILL_NICENESS = 5

_FLAG_BYTES = 4
_IDLE, _BUSY, _BUSY_WITH_PREFILL = range(3)
# Beside a busy prefill worker, tokens come this many mean steps apart. A step on half of the cores
# takes about 1.7 times as long, so the median latency stays within 2.5 times the quiet one.
_LENDING_PERIOD = 1.35
_DECAY = 0.2


class CoreBoard:
    """A shared file with an int32 for each worker: 0 unless it is computing.

    A worker owns a flag by a lock on it, so a restarted worker takes over and clears a dead one's.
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

    @property
    def is_prefill_busy(self) -> bool:
        return _BUSY_WITH_PREFILL in self.flags

    def _claim(self, path: Path) -> int:
        for index in range(len(self.flags)):
            with suppress(OSError):
                exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
                fcntl.lockf(self._file, exclusive, _FLAG_BYTES, index * _FLAG_BYTES)
                return index
        raise StartupError(f"--core-board {path} has no room for another worker")


class CoreLender:
    """Has a decode worker lend its cores between steps, while a prefill worker is busy.

    A step's tokens are held back until its period ends. A slow step thus shortens the loan, and
    does not lengthen the inter-token latency.
    """

    def __init__(
        self,
        board: CoreBoard,
        inter_token_seconds: float,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._board, self._target_seconds, self._sleep = board, inter_token_seconds, sleep
        self._mean_seconds = 0.0

    def after_step(self, seconds: float) -> None:
        self._mean_seconds += (seconds - self._mean_seconds) * _DECAY
        period = min(_LENDING_PERIOD * self._mean_seconds, 2 * seconds, self._target_seconds)
        if period > seconds and self._board.is_prefill_busy:
            self._board.set_busy(False)
            self._sleep(period - seconds)
