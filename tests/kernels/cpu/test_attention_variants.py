"""Sliding windows, sinks, partial RoPE, shared KV and tokens that are not stored."""

import itertools
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.testing import assert_close

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.caches import LatentRows
from staffel_kernels.interface.shapes import NO_PAGE, NO_SLOT, AttentionShape, LatentShape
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
)
from tests.kernels.cpu.test_attention import qkv_width

LENGTH = 560  # three segments
SHAPE = AttentionShape(layer_count=1, head_count=3, kv_head_count=1, head_size=10, window=270)


def attend(kernels, shape, chunk_sizes, rope_size=4, length=LENGTH):
    """Computes a sequence chunk by chunk, and drops the pages that the window has left."""
    (pages,) = scattered_pages([length])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        values, sinks = torch.randn(length, qkv_width(shape)), torch.randn(shape.head_count) * 3
        cos_sin_cache = random_cos_sin_cache(length, rope_size) if rope_size else None
    kv_cache = kernels.kv_cache(shape, len(pages))
    poison_pages(kv_cache, shape, len(pages))
    parts, start, sizes = [], 0, itertools.cycle(chunk_sizes)
    while start < length:
        end = min(start + next(sizes), length)
        dropped = max(0, start - (shape.window or length) + 1) // PAGE_TOKENS
        batch = batch_of([Chunk([NO_PAGE] * dropped + pages[dropped:], range(start, end))])
        qkv = rows_of(values[start:end])
        out = poisoned(end - start, shape.head_count * shape.head_size)
        kv_cache.rotate_and_store(0, qkv, cos_sin_cache, batch)
        kv_cache.attend(0, out, qkv, shape.head_size**-0.5, batch, sinks)
        parts.append(live(out))
        start = end
    return torch.cat(parts)


@pytest.mark.parametrize(
    ("shape", "rope_size", "length"),
    [
        (AttentionShape(1, 1, 1, 7, window=1), 0, LENGTH),
        (AttentionShape(1, 2, 2, 22, window=5), 22, LENGTH),
        (AttentionShape(1, 7, 1, 9, window=128), 2, LENGTH),
        (AttentionShape(1, 2, 1, 40), 10, LENGTH),
        (SHAPE, 4, LENGTH),
        (AttentionShape(1, 4, 2, 256, window=33), 64, 60),
        (AttentionShape(1, 2, 1, 512), 128, 60),
    ],
)
def test_windows_sinks_and_partial_rope(kernels, shape, rope_size, length):
    actual, expected = (
        attend(backend, shape, [41, 1, 250, 1, 3], rope_size, length)
        for backend in (kernels, ReferenceKernels())
    )
    assert_close(actual, expected, atol=2e-5, rtol=1e-5)


@cache
def baseline(window):
    return attend(CpuKernels(1, "portable"), replace(SHAPE, window=window), [LENGTH])


@pytest.mark.parametrize("window", [3, 270])
@pytest.mark.parametrize(("thread_count", "chunk_sizes"), [(1, [100]), (5, [1, 1, 2, 7, 45])])
def test_a_window_is_batch_invariant(kernels, window, thread_count, chunk_sizes):
    kernels.set_thread_count(thread_count)
    assert same_bits(attend(kernels, replace(SHAPE, window=window), chunk_sizes), baseline(window))


def test_a_wider_window_changes_only_the_rows_that_see_more():
    assert same_bits(baseline(271)[:270], baseline(270)[:270])
    assert not same_bits(baseline(271)[270], baseline(270)[270])


def test_a_nan_before_the_window_does_not_reach_later_tokens(kernels):
    shape = replace(SHAPE, window=2)
    qkv, out = rows_of(torch.randn(6, qkv_width(shape))), poisoned(6, 30)
    qkv.values[0] = torch.nan
    kv_cache, batch = kernels.kv_cache(shape, 1), batch_of([Chunk([0], range(6))])
    kv_cache.rotate_and_store(0, qkv, None, batch)
    kv_cache.attend(0, out, qkv, 1, batch)
    assert live(out).isnan().any(1).tolist() == [True] * 2 + [False] * 4


def test_only_the_pages_in_the_window_must_exist():
    shape = replace(SHAPE, window=17)
    kv_cache = CpuKernels(1).kv_cache(shape, 1)

    def decode(position):
        batch = batch_of([Chunk([NO_PAGE, 0, 0], range(position, position + 1))])
        kv_cache.attend(0, poisoned(1, 30), poisoned(1, 50), 1, batch)

    decode(32)
    with pytest.raises(ValueError, match="page is out of range"):
        decode(31)


def test_a_layer_that_shares_kv_stores_nothing(kernels):
    values, queries = torch.randn(21, 50), torch.randn(21, 30)
    cos_sin_cache, batch = random_cos_sin_cache(21, 6), batch_of([Chunk([1, 0], range(21))])
    results = []
    for backend in (kernels, ReferenceKernels()):
        kv_cache, own, out = backend.kv_cache(SHAPE, 2), rows_of(queries), poisoned(21, 30)
        poison_pages(kv_cache, SHAPE, 2)
        kv_cache.rotate_and_store(0, rows_of(values), cos_sin_cache, batch)
        blocks = read_blocks(kv_cache, [0, 1])
        kv_cache.rotate_and_store(0, own, cos_sin_cache, batch)
        kv_cache.attend(0, out, own, 0.3, batch)
        assert read_blocks(kv_cache, [0, 1]) == blocks
        results.append((live(own), live(out)))
    assert_close(*results)


@pytest.mark.parametrize("shape", [SHAPE, LatentShape(1, 3, 5, 4)])
def test_a_token_without_a_slot_is_rotated_but_not_stored(kernels, shape):
    is_latent = isinstance(shape, LatentShape)
    values = [torch.randn(21, width) for width in ((15, 12, 5, 4) if is_latent else (50,))]
    cos_sin_cache, batch = random_cos_sin_cache(21, 4), batch_of([Chunk([1, 0], range(21))])
    batch.slots[::3] = NO_SLOT
    rotated, blocks = [], []
    for backend in (kernels, ReferenceKernels()):
        pages = (backend.latent_cache if is_latent else backend.kv_cache)(shape, 2)
        poison_pages(pages, shape, 2)
        rows = list(map(rows_of, values))
        pages.rotate_and_store(0, LatentRows(*rows) if is_latent else rows[0], cos_sin_cache, batch)
        rotated.append(list(map(live, rows)))
        blocks.append(read_blocks(pages, [0, 1]))
    assert_close(*rotated)
    assert blocks[0] == blocks[1]


@pytest.mark.parametrize("size", [3, 12])
def test_a_rope_that_does_not_fit_is_refused(size):
    kv_cache, batch = CpuKernels(1).kv_cache(SHAPE, 1), batch_of([Chunk([0], range(1))])
    with pytest.raises(ValueError, match="even size of at most 10"):
        kv_cache.rotate_and_store(0, poisoned(1, 50), torch.ones(4, size), batch)
