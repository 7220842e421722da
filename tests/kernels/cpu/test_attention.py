"""The KV cache against the reference."""

import random

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.caches import KvCache
from staffel_kernels.interface.shapes import AttentionShape
from staffel_kernels.reference import ReferenceKernels
from tests.kernels.buffers import (
    Chunk,
    batch_of,
    live,
    poison_pages,
    poisoned,
    random_cos_sin_cache,
    read_blocks,
    rows_of,
    same_bits,
    scattered_pages,
    write_blocks,
)

SHAPES = [
    AttentionShape(layer_count=2, head_count=1, kv_head_count=1, head_size=2),
    AttentionShape(layer_count=2, head_count=6, kv_head_count=2, head_size=64),
    AttentionShape(layer_count=3, head_count=7, kv_head_count=1, head_size=22),
    AttentionShape(layer_count=2, head_count=3, kv_head_count=3, head_size=80),
    AttentionShape(layer_count=2, head_count=50, kv_head_count=1, head_size=6),
]
# The positions that each of three sequences computes, step by step.
STEPS = [
    [range(250), range(1), range(16)],
    [range(250, 261), range(1, 2), range(16, 35)],
    [range(261, 262), range(2, 3), range(35, 36)],
    [range(262, 263)],
]


def qkv_width(shape: AttentionShape) -> int:
    return (shape.head_count + 2 * shape.kv_head_count) * shape.head_size


def attend(
    cache: KvCache,
    shape: AttentionShape,
    values: Tensor,
    cos_sin_cache: Tensor,
    chunks: list[Chunk],
) -> Tensor:
    qkv, batch = rows_of(values), batch_of(chunks)
    out = poisoned(len(values), shape.head_count * shape.head_size)
    cache.rotate_and_store(1, qkv, cos_sin_cache, batch)
    cache.attend(1, out, qkv, 0.3, batch)
    return live(out)


@pytest.mark.parametrize("shape", SHAPES)
def test_ragged_steps_over_scattered_pages(kernels: CpuKernels, shape: AttentionShape) -> None:
    pages = scattered_pages([263, 3, 36])
    page_count = sum(map(len, pages))
    cos_sin_cache = random_cos_sin_cache(263, shape.head_size)
    caches = [backend.kv_cache(shape, page_count) for backend in (kernels, ReferenceKernels())]
    for cache in caches:
        poison_pages(cache, shape, page_count)
    for step in STEPS:
        chunks = list(map(Chunk, pages, step))
        values = torch.randn(sum(map(len, step)), qkv_width(shape))
        actual, expected = (attend(cache, shape, values, cos_sin_cache, chunks) for cache in caches)
        assert_close(actual, expected, atol=2e-5, rtol=1e-5)
    assert read_blocks(caches[0], range(page_count)) == read_blocks(caches[1], range(page_count))


@pytest.mark.parametrize("shape", SHAPES)
def test_blocks_return_unchanged(kernels: CpuKernels, shape: AttentionShape) -> None:
    cache = kernels.kv_cache(shape, 3)
    blocks = {page: random.randbytes(shape.block_bytes) for page in (2, 0, 1)}
    write_blocks(cache, blocks)
    assert read_blocks(cache, list(blocks)) == list(blocks.values())


def test_a_later_nan_does_not_reach_earlier_tokens(kernels: CpuKernels) -> None:
    shape = SHAPES[1]
    values, cos_sin_cache = (
        torch.randn(4, qkv_width(shape)),
        random_cos_sin_cache(4, shape.head_size),
    )
    cache, chunks = kernels.kv_cache(shape, 1), [Chunk([0], range(4))]
    clean = attend(cache, shape, values, cos_sin_cache, chunks)
    values[3] = torch.nan
    assert same_bits(attend(cache, shape, values, cos_sin_cache, chunks)[:3], clean[:3])
