"""A `Device` that computes nothing, and only takes the time that an H100 would for Llama 3.1 8B.

Its tensors are on the meta device. Uploads are copied once, as into pinned memory, and calls to the
driver cost nothing. It samples words at random, as far as a row's mask allows.
"""

import os
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import torch

from staffel_kernels.cuda.graph_runner import CudaGraphRunner

STEP_SECONDS, TOKEN_SECONDS = 6.5e-3, 25e-6
KV_SECONDS = 131_072 / 3e12  # to read one token's keys and values
POOL_TOKENS = 450_000  # what the card holds, and so the most that a step can read
WORDS = range(1000, 50_000)  # token ids


class TimedDevice:
    place = torch.device("meta")
    kind, shared_bytes = "sm90", 227 << 10
    multiprocessor_count = 132
    compute_stream = nullcontext

    def __init__(self):
        self.busy_seconds = self.idle_seconds = self.own_cpu_seconds = 0.0
        self.step_ends = deque(maxlen=1000)  # each with the time that it had waited before
        self.step_count = self.sequence_count = 0
        self.given = None
        self._busy_until = time.monotonic()
        self._pinned = np.zeros(32 << 20, np.uint8)
        self._waiter = ThreadPoolExecutor(1, "gpu")
        self._random, self._chooser = np.random.default_rng(0), random.Random(0)

    def take_time(self, step):
        read_tokens = min(sum(step.starts), POOL_TOKENS)
        seconds = STEP_SECONDS + read_tokens * KV_SECONDS + len(step.token_ids) * TOKEN_SECONDS
        seconds /= int(os.environ.get("WORLD_SIZE", 1))  # which the first rank sets as it loads
        idle = max(0.0, time.monotonic() - self._busy_until)
        self._busy_until += idle + seconds
        self.step_count += 1
        self.sequence_count += len(step.slots)
        self.busy_seconds += seconds
        self.idle_seconds += idle
        self.step_ends.append((self._busy_until, idle))

    def upload(self, target, source):
        if not source.is_meta:
            data = source.numpy().reshape(-1).view(np.uint8)[: len(self._pinned)]
            self._pinned[: len(data)] = data

    def upload_rows(self, target, pieces):
        np.concatenate(
            pieces, out=self._pinned[: target.nbytes].view(np.int32).reshape(target.shape)
        )

    def download(self, source, convert):
        end, given = self._busy_until, self.given

        def wait():
            started = time.thread_time()
            results = self._sample(source.shape, given) if source.numel() else None
            self.own_cpu_seconds += time.thread_time() - started
            time.sleep(max(0.0, end - time.monotonic()))
            return convert(results)

        return self._waiter.submit(wait)

    def record(self, work):
        return self.nothing

    def pinned(self, *shape):
        return torch.zeros(shape, dtype=torch.uint8)

    def on_copy_stream(self, work):
        work()
        return self.nothing

    def nothing(self, *arguments, **named):
        pass

    launch = call = linear = copy = can_attend = nothing

    def _sample(self, shape, given):
        results = np.zeros(shape, np.int32)
        results[:, 0] = WORDS.start + len(WORDS) ** self._random.random(shape[0])  # Zipf's law
        rows, first = np.asarray(given.masked_rows), 0
        for masks in given.masks:
            own, first = rows[first : first + len(masks)], first + len(masks)
            words = results[own, 0]
            is_allowed = masks[np.arange(len(own)), words // 32] >> words % 32 & 1
            for index in np.flatnonzero(is_allowed == 0).tolist():
                results[own[index], 0] = self._any_allowed(masks[index])
        return torch.from_numpy(results)

    def _any_allowed(self, mask):
        """This has to be quick, since it takes the host's time where a card would not."""
        word = int(self._chooser.choice((mask != 0).nonzero()[0]))
        bits = int(mask[word])
        return 32 * word + self._chooser.choice([bit for bit in range(32) if bits >> bit & 1])


class TimedGraphRunner(CudaGraphRunner):
    """Tells the device what its steps are, which it cannot read from the meta device."""

    def forward(self, step):
        super().forward(step)
        self._device.take_time(step)

    def sample(self, given):
        self._device.given = given
        return super().sample(given)
