"""Chooses tile sizes by timing them on the card, and keeps the choices for later starts.

Triton's own autotuner times a kernel on its real arguments, but a worker prepares on an empty
batch. So each task brings a trial on made-up input, which runs when the task is first met: in the
eager pass that comes before a graph's capture.
"""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import triton
from triton.errors import TritonError

from staffel_kernels.cuda.device import Device

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[], None]

_BUDGET_SECONDS = 40.0  # for each start, compiling included
_ROW_BUCKETS = 1, 16, 64, 256, 1024


def row_bucket(bound: int, capacity: int) -> int:
    """The row count whose tiles serve for `bound` rows."""
    return min(capacity, next((rows for rows in _ROW_BUCKETS if rows >= bound), capacity))


class Tuner:
    """Keeps a file in `folder` for each choice. Without a folder, nothing is tuned."""

    def __init__(
        self, device: Device, folder: Path | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._device, self._folder, self._clock = device, folder, clock
        self._seconds_left = _BUDGET_SECONDS
        self._chosen: dict[Hashable, Any] = {}

    def choose(
        self, task: Hashable, list_candidates: Callable[[], Sequence[T]], trial: Callable[[T], Work]
    ) -> T:
        """Return the candidate whose trial is quickest, or the first once the budget is spent.

        `task` names the kernel and its shapes, by a `repr` that is the same in every process.
        """
        if task not in self._chosen:
            candidates = list_candidates()
            self._chosen[task] = candidates[self._index(task, candidates, trial)]
        chosen: T = self._chosen[task]
        return chosen

    def _index(self, task: Hashable, candidates: Sequence[T], trial: Callable[[T], Work]) -> int:
        if self._folder is None or self._device.name is None or len(candidates) == 1:
            return 0
        names = [repr(candidate) for candidate in candidates]
        key = repr((self._device.name, triton.__version__, task, names))
        path = self._folder / hashlib.sha256(key.encode()).hexdigest()[:32]
        with suppress(OSError, ValueError):
            return names.index(path.read_text())
        seconds: list[float] = []
        while len(seconds) < len(candidates) and self._seconds_left > 0:
            seconds.append(self._time(trial, candidates[len(seconds)]))
        best = min(range(len(seconds)), key=seconds.__getitem__, default=0)
        if len(seconds) == len(candidates):  # or a later start goes on with it
            _save(path, names[best])
        return best

    def _time(self, trial: Callable[[T], Work], candidate: T) -> float:
        started = self._clock()
        try:
            return self._device.seconds(trial(candidate))
        except TritonError:  # such as too little shared memory
            return float("inf")
        finally:
            self._seconds_left -= self._clock() - started


def _save(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(f".{os.getpid()}")).write_text(text)
        draft.replace(path)
    except OSError as error:
        log.warning("cannot keep tuned tiles in %s: %s", path.parent, error.strerror)
