"""The gated delta net and Mamba-2: against the reference, and their batch invariance."""

import itertools
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.testing import assert_close

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.caches import Convolution, Recurrence
from staffel_kernels.interface.shapes import CONV_TAPS, NO_PAGE, ROLLBACK_TOKENS, RecurrentShape
from staffel_kernels.reference import ReferenceKernels
from tests.kernels.buffers import (
    Chunk,
    batch_of,
    int32,
    live,
    poison_pages,
    poisoned,
    read_blocks,
    rows_of,
    same_bits,
    scattered_pages,
    write_blocks,
)

# Layers, heads, key heads, key size and value size. More than eight heads to a key head make
# several tasks, and values that fill whole tiles are read straight from the pages.
SHAPES = [
    RecurrentShape(2, 1, 1, 1, 1, "delta"),
    RecurrentShape(2, 2, 1, 128, 128, "delta"),
    RecurrentShape(3, 2, 2, 3, 290, "mamba2"),
    RecurrentShape(2, 20, 2, 19, 7, "delta"),
    RecurrentShape(2, 11, 1, 21, 32, "mamba2"),
]
LENGTH, PAGE_COUNT, SLOT_COUNT = 83, 12, 3


class Layer:
    """Layer 1 of a poisoned cache, with the same weights and inputs on every back end."""

    def __init__(self, kernels, shape):
        heads, channels, is_delta = shape.head_count, shape.channel_count, shape.rule == "delta"
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            weights, bias = torch.randn(CONV_TAPS, channels) / 2, torch.randn(channels) / 2
            skip = None if is_delta else torch.randn(heads)
            rates = -torch.logspace(-2, 1.2, heads)
            self.recurrence = Recurrence(rates, torch.randn(heads), skip)
            self.inputs = torch.randn(SLOT_COUNT, LENGTH, channels + heads * (1 + is_delta))
        self.convolution, self.shape = Convolution(weights, bias), shape
        self.cache = kernels.recurrent_cache(shape, PAGE_COUNT, SLOT_COUNT)
        poison_pages(self.cache, shape, PAGE_COUNT)

    def inputs_of(self, chunks):
        return torch.cat([self.inputs[chunk.batch_slot, chunk.positions] for chunk in chunks])

    def step(self, chunks, inputs=None):
        """Returns the outputs of the convolution and the scan, side by side."""
        inputs = self.inputs_of(chunks) if inputs is None else inputs
        channels, batch = self.shape.channel_count, batch_of(chunks)
        x, gates = rows_of(inputs[:, :channels]), rows_of(inputs[:, channels:])
        qkv = poisoned(len(inputs), channels)
        out = poisoned(len(inputs), self.shape.channel_widths[2])
        self.cache.convolve(1, qkv, x, self.convolution, batch)
        self.cache.scan(1, out, qkv, gates, self.recurrence, batch)
        return torch.cat([live(qkv), live(out)], dim=1)

    def states(self, pages):
        blocks = bytearray().join(read_blocks(self.cache, pages))
        return torch.frombuffer(blocks, dtype=torch.float32)


@pytest.mark.parametrize("shape", SHAPES)
def test_ragged_steps_over_scattered_pages(kernels, shape):
    pages = scattered_pages([LENGTH, 3, 36])
    pages[0][1] = NO_PAGE
    layers = [Layer(backend, shape) for backend in (kernels, ReferenceKernels())]
    for step in [
        [range(53), range(1), range(16)],
        [range(53, 66), range(1, 2), range(16, 31)],
        [range(62, 63), range(2, 3), range(31, 32)],
        [range(63, 65), range(1), range(32, 36)],
    ]:
        chunks = list(map(Chunk, pages, step, [2, 0, 1]))
        actual, expected = (layer.step(chunks) for layer in layers)
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    actual, expected = (layer.states(range(PAGE_COUNT)) for layer in layers)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def compute(kernels, shape, chunk_sizes, draft_size=0):
    """Computes a sequence behind another one, and returns its outputs and its last state.

    Each chunk ends in a wrong draft, which the next rolls back. A step has only the pages that
    the interface promises.
    """
    layer, parts, start, sizes = Layer(kernels, shape), [], 0, itertools.cycle(chunk_sizes)
    pages, other_pages = scattered_pages([LENGTH + PAGE_TOKENS, 20])
    while start < LENGTH:
        end = min(start + next(sizes), LENGTH)
        needed = {position // PAGE_TOKENS - 1 for position in (start, end, end + draft_size)}
        table = [page if index in needed else NO_PAGE for index, page in enumerate(pages)]
        other, own = Chunk(other_pages, range(start % 20 + 1), 0), range(start, end + draft_size)
        inputs = layer.inputs_of([other, Chunk(table, range(start, end), 1)])
        inputs = torch.cat([inputs, torch.full((draft_size, inputs.shape[1]), torch.nan)])
        outputs = layer.step([other, Chunk(table, own, 1)], inputs)
        parts.append(outputs[len(other.positions) :][: end - start])
        start = end
    return torch.cat([*map(torch.flatten, parts), layer.states([pages[LENGTH // PAGE_TOKENS - 1]])])


@cache
def baseline(shape):
    return compute(CpuKernels(1, "portable"), shape, [LENGTH])


@pytest.mark.parametrize("shape", SHAPES[3:])
@pytest.mark.parametrize(
    ("thread_count", "chunk_sizes", "draft_size"),
    [(1, [16], 0), (2, [1], 0), (5, [7, 45, 1], 0), (3, [1], ROLLBACK_TOKENS), (2, [3, 37], 5)],
)
def test_every_path_gives_the_same_bits(kernels, shape, thread_count, chunk_sizes, draft_size):
    kernels.set_thread_count(thread_count)
    assert same_bits(compute(kernels, shape, chunk_sizes, draft_size), baseline(shape))


@pytest.mark.parametrize("shape", SHAPES[3:])
def test_other_numerics_are_close_but_not_the_same(shape):
    expected = compute(ReferenceKernels(), shape, [3, 37], 5)
    assert_close(baseline(shape), expected, atol=1e-4, rtol=1e-4, equal_nan=True)
    assert not same_bits(baseline(shape), expected)


@pytest.mark.parametrize("shape", SHAPES[3:])
def test_a_copied_block_restores_the_state(kernels, shape):
    source, target = Layer(kernels, shape), Layer(kernels, shape)
    whole = source.step([Chunk([0, 1, 2, 3], range(50))])
    inputs, rest = source.inputs[0, 32:50], [Chunk([NO_PAGE, 7, 7, NO_PAGE], range(32, 50), 2)]
    for page, is_right in [(1, True), (0, False)]:
        write_blocks(target.cache, {7: read_blocks(source.cache, [page])[0]})
        assert same_bits(target.step(rest, inputs), whole[32:]) == is_right


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_slots": int32([SLOT_COUNT])}, "batch slot"),
        ({"batch_slots": int32([-1])}, "batch slot"),
        ({"page_table": int32([NO_PAGE, 1, 2])[None]}, "page"),
        ({"page_table": int32([0, 1, NO_PAGE])[None]}, "page"),
        ({"page_table": int32([0, PAGE_COUNT, 2])[None]}, "page"),
        ({"page_table": int32([0, 1])[None]}, "page"),
        ({"positions": int32([16] * 32)}, "not consecutive"),
    ],
)
def test_a_wrong_batch_is_refused(changes, message):
    layer = Layer(CpuKernels(1), SHAPES[0])
    batch = replace(batch_of([Chunk([0, 1, 2], range(16, 48))]), **changes)
    qkv, out, gates = (poisoned(32, width) for width in (3, 1, 2))
    with pytest.raises(ValueError, match=message):
        layer.cache.convolve(1, qkv, poisoned(32, 3), layer.convolution, batch)
    with pytest.raises(ValueError, match=message):
        layer.cache.scan(1, out, qkv, gates, layer.recurrence, batch)
