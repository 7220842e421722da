"""A runner without a model, whose output still depends on every KV slot that it should read."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np

from staffel_engine.kv.block_hash import BLOCK_TOKENS
from staffel_kernels.interface.blocks import DirectCopier
from staffel_kernels.interface.host_slots import HostSlots
from staffel_kernels.interface.sampling import DECISIVE_BIAS, OUTPUT_COUNT, Sampled
from tests.fakes.bounded_cache import FakeBoundedCache

MODULUS = 2**61 - 1
ECHO_SEED = 424242  # with this seed the runner repeats the prompt, so a test can script its output
SCRIPT_SEED = (
    434343  # with this one it says what `script` has put in the request, if that is allowed
)
POISON_SEED = 444444  # and with this one it takes its process down


def script(token_ids):
    bias = {position: token_id / 1000 for position, token_id in enumerate(token_ids)}
    return {"seed": SCRIPT_SEED, "logit_bias": bias}


def allowed_ids(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))


def roll(state, token_id):
    return (state * 1_000_003 + token_id + 1) % MODULUS


def next_token(states, sampling, vocab_size):
    noise = sampling.seed + sampling.choice if sampling.temperature else 0
    return (int(np.bitwise_xor.reduce(states)) + noise) % MODULUS % vocab_size


def score(states, token_id):
    """A log-probability that depends on every slot before the token, and is exact in float32."""
    return -((int(np.bitwise_xor.reduce(states)) + token_id) % 65_536) / 1024


def solo_scores(prompt):
    states = np.array(list(accumulate(prompt, roll, initial=0))[1:], np.int64)
    return [score(states[:position], prompt[position]) for position in range(1, len(prompt))]


def solo_run(prompt, max_tokens, sampling, vocab_size):
    """What the runner generates when nothing goes wrong."""
    states, tokens = [0], list(prompt)
    while len(tokens) < len(prompt) + max_tokens:
        for token_id in tokens[len(states) - 1 :]:
            states.append(roll(states[-1], token_id))
        tokens.append(next_token(np.array(states[1:], np.int64), sampling, vocab_size))
    return tokens[len(prompt) :]


class FakeRunner:
    """Each slot holds a rolling hash of the tokens so far; a token is derived from all the slots.

    A wrong, stale or half-copied block therefore changes the output. Steps are queued for a thread,
    as they are for a GPU.
    """

    block_bytes = BLOCK_TOKENS * 8
    stage_count = 1
    supports_overlap = True

    def __init__(
        self,
        capacity,
        vocab_size=1000,
        step_seconds=0.0,
        token_seconds=0.0,
        copy_seconds=0.0,
        padding=0,
        snapshot_bytes=0,
    ):
        """`padding` lengthens blocks by so many bytes, and `snapshot_bytes` a bounded group's."""
        self.blocks = [
            DirectCopier(self.block_bytes + padding, self._read_block, self._write_block)
        ]
        self.bounded = None
        if capacity.bounded:
            self.bounded = FakeBoundedCache(capacity, snapshot_bytes)
            self.blocks.append(self.bounded.blocks)
        self.slots = np.full((capacity.page_count, BLOCK_TOKENS), -1, np.int64)
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._step_seconds = step_seconds
        self._token_seconds = token_seconds
        self._copy_seconds = copy_seconds
        self._batch = HostSlots(vocab_size, len(self.blocks))
        self._device = ThreadPoolExecutor(1)

    def forward(self, step):
        self._forward_end = self._device.submit(self._forward, step)

    def forward_end(self):
        return self._forward_end

    def sample(self, given):
        forward_end = self._forward_end
        return self._device.submit(lambda: forward_end.result() or self._sample_all(given))

    def run(self, step, given):
        self._forward(step)
        return self._sample_all(given)

    def _read_block(self, page, block):
        block[-FakeRunner.block_bytes :] = self.slots[page].tobytes()

    def _write_block(self, page, block):
        if self._copy_seconds:
            time.sleep(self._copy_seconds)
        self.slots[page] = np.frombuffer(block[-FakeRunner.block_bytes :], np.int64)

    def _forward(self, step):
        assert len(step.token_ids) <= self._capacity.step_tokens
        assert len(step.slots) == len(set(step.slots))
        assert max(step.slots) < self._capacity.max_sequences
        assert sum(step.score_counts + step.sample_counts) <= self._capacity.max_sequences
        if seconds := self._step_seconds + len(step.token_ids) * self._token_seconds:
            time.sleep(seconds)
        self._rows = [row for chunk in self._batch.begin(step) for row in self._compute(chunk)]

    def _compute(self, chunk):
        """Write the chunk's KV, and return for each row what `_sample` needs to know."""
        pages = chunk.slot.tables[0]

        def slot(position):
            return pages[position // BLOCK_TOKENS], position % BLOCK_TOKENS

        assert chunk.end <= self._capacity.context_tokens
        state = int(self.slots[slot(chunk.start - 1)]) if chunk.start else 0
        if self.bounded:
            state += self.bounded.fault(chunk, lambda position: int(self.slots[slot(position)]))
        for position, token_id in enumerate(chunk.token_ids, chunk.start):
            state = roll(state, token_id)
            if position >= chunk.write_start:
                self.slots[slot(position)] = state
            if self.bounded:
                self.bounded.write(chunk, position, state)
        if not chunk.logit_count:
            return []
        states = self.slots[np.array(pages)].ravel()
        return [(states, chunk.slot.joined.prompt_length)] * chunk.logit_count

    def _sample_all(self, given):
        def sample(rows):
            return [
                self._sample(states[: metadata.position], prompt_length, metadata)
                for (states, prompt_length), metadata in zip(self._rows, rows, strict=True)
            ]

        return self._batch.sample(given, sample)

    def _sample(self, states, prompt_length, metadata):
        if metadata.sampling.seed == POISON_SEED:
            os._exit(3)
        bias = metadata.sampling.logit_bias
        if forced := [token_id for token_id in bias if bias[token_id] == DECISIVE_BIAS]:
            return Sampled(forced[0], score(states, forced[0]))
        if metadata.sampling.seed == ECHO_SEED:
            before, after = [0, *states.tolist()][metadata.position - prompt_length :][:2]
            return Sampled((after - roll(before, 0)) % MODULUS)
        allowed = allowed_ids(metadata.allowed) if metadata.allowed else range(self._vocab_size)
        scripted = metadata.sampling.logit_bias.get(metadata.position - prompt_length, -1)
        if metadata.sampling.seed == SCRIPT_SEED and round(scripted * 1000) in allowed:
            return Sampled(round(scripted * 1000))
        index = next_token(states, metadata.sampling, len(allowed))
        if metadata.counts:  # so that a wrong count changes the output too
            index = (index + sum(metadata.counts) + OUTPUT_COUNT * len(metadata.draft)) % len(
                allowed
            )
        if bias.get(int(allowed[index])) == -DECISIVE_BIAS:
            index -= 1
        return Sampled(int(allowed[index]))
