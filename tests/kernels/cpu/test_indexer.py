"""The sparse indexer, and latent attention over the tokens that it selects."""

import itertools
import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.testing import assert_close

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.caches import IndexerRows, LatentRows, LayerNorm
from staffel_kernels.interface.shapes import NO_SLOT, IndexerShape, LatentShape
from staffel_kernels.reference import ReferenceKernels
from tests.kernels.buffers import (
    SPARE_ROWS,
    Chunk,
    batch_of,
    int32,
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

SHAPES = [IndexerShape(2, 1, 3, 1), IndexerShape(2, 11, 21, 40), IndexerShape(3, 64, 128, 300)]
UNWRITTEN = -7


def widths(shape):
    return shape.head_count * shape.head_size, shape.head_size, shape.head_count


def as_floats(blocks):
    return torch.frombuffer(bytearray().join(blocks), dtype=torch.bfloat16).float()


def select(indexer, shape, rows, batch):
    count = int(batch.token_count)
    selected = torch.full((count + SPARE_ROWS, shape.top_k), UNWRITTEN, dtype=torch.int32)
    indexer.select(1, selected, rows, batch)
    return selected


@pytest.mark.parametrize("shape", SHAPES)
def test_rotate_and_store(kernels, shape):
    values = [torch.randn(21, width) + 1 for width in widths(shape)]
    norm = LayerNorm(*torch.randn(2, shape.head_size), 0.01)
    cos_sin_cache = random_cos_sin_cache(30, shape.head_size // 2 + 1)
    batch = batch_of([Chunk([2, 0], range(9, 30))])
    batch.slots[::4] = NO_SLOT
    queries, keys = [], []
    for backend in (kernels, ReferenceKernels()):
        indexer, rows = backend.indexer_cache(shape, 3), IndexerRows(*map(rows_of, values))
        poison_pages(indexer, shape, 3)
        indexer.rotate_and_store(1, rows, norm, cos_sin_cache, batch)
        queries.append(live(rows.queries))
        keys.append(as_floats(read_blocks(indexer, range(3))))
    assert_close(*queries)
    assert_close(*keys, atol=1e-6, rtol=2**-7, equal_nan=True)


def test_blocks_return_unchanged(kernels):
    indexer = kernels.indexer_cache(SHAPES[1], 3)
    blocks = {page: random.randbytes(SHAPES[1].block_bytes) for page in (2, 0, 1)}
    write_blocks(indexer, blocks)
    assert read_blocks(indexer, list(blocks)) == list(blocks.values())


@pytest.mark.parametrize("shape", SHAPES)
def test_select(kernels, shape):
    """Small whole numbers make every score exact, and many of them equal."""
    spans = [range(1100, 1103), range(70), range(297, 303)]
    pages = scattered_pages([span.stop for span in spans])
    sizes = sum(map(len, pages)), shape.layer_count, PAGE_TOKENS, shape.head_size
    keys = torch.randint(-2, 3, sizes).bfloat16()
    for own, span in zip(pages, spans, strict=True):
        keys[own[-1], :, span.stop % PAGE_TOKENS :] = torch.nan
    blocks = dict(enumerate(page.view(torch.uint8).numpy().tobytes() for page in keys))
    batch = batch_of(list(map(Chunk, pages, spans)))
    rows = IndexerRows(*(rows_of(torch.randint(-2, 3, (79, w)).float()) for w in widths(shape)))
    results = []
    for backend in (kernels, ReferenceKernels()):
        indexer = backend.indexer_cache(shape, len(blocks))
        write_blocks(indexer, blocks)
        results.append(select(indexer, shape, rows, batch))
    assert torch.equal(*results)


def test_scores_that_are_nan_still_select_distinct_tokens(kernels):
    shape = SHAPES[1]
    rows = IndexerRows(*(poisoned(1, width) for width in widths(shape)))
    batch = batch_of([Chunk([0, 1, 2, 3], range(60, 61))])
    assert select(kernels.indexer_cache(shape, 4), shape, rows, batch)[0].tolist() == [*range(40)]


def latent_widths(shape):
    sizes = [shape.latent_size, shape.rope_size]
    return [shape.head_count * size for size in sizes] + sizes


@pytest.mark.parametrize(
    ("shape", "top_k"),
    [
        (LatentShape(2, 1, 1, 2), 1),
        (LatentShape(2, 67, 37, 6), 270),
        (LatentShape(2, 2, 512, 64), 19),
    ],
)
def test_attend_selected(kernels, shape, top_k):
    pages, spans = scattered_pages([300, 20]), [range(298, 300), range(20)]
    stored = batch_of(
        [Chunk(own, range(span.stop)) for own, span in zip(pages, spans, strict=True)]
    )
    batch = batch_of(list(map(Chunk, pages, spans)))
    selected = torch.full((22, top_k), UNWRITTEN, dtype=torch.int32)
    for row, position in enumerate(batch.positions.tolist()):
        chosen = torch.randperm(position + 1)[:top_k].sort().values
        selected[row, : len(chosen)] = stored.slots[chosen + 300 * (row >= 2)]
    values = [torch.randn(320, width) for width in latent_widths(shape)]
    cos_sin_cache, results = random_cos_sin_cache(300, shape.rope_size), []
    for backend in (kernels, ReferenceKernels()):
        latents, out = backend.latent_cache(shape, 21), poisoned(22, values[0].shape[1])
        poison_pages(latents, shape, 21)
        latents.rotate_and_store(1, LatentRows(*map(rows_of, values)), cos_sin_cache, stored)
        rows = LatentRows(*(rows_of(each[:22]) for each in values))
        latents.attend_selected(1, out, rows, 0.1, selected, batch)
        results.append(live(out))
    assert_close(*results, atol=2e-5, rtol=1e-5)


def sparse_attention(kernels, chunk_sizes, top_k=270):
    """Computes a sequence of 330 tokens chunk by chunk, with the indexer's selection."""
    shape, latent_shape = IndexerShape(2, 9, 6, top_k), LatentShape(2, 3, 5, 4)
    (pages,) = scattered_pages([330])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        values = [torch.randn(330, w) for w in (*widths(shape), *latent_widths(latent_shape))]
        norm, cos_sin_cache = LayerNorm(*torch.randn(2, 6), 1e-6), random_cos_sin_cache(330, 4)
    indexer, latents = kernels.indexer_cache(shape, 21), kernels.latent_cache(latent_shape, 21)
    poison_pages(indexer, shape, 21)
    poison_pages(latents, latent_shape, 21)
    parts, start, sizes = [], 0, itertools.cycle(chunk_sizes)
    while start < 330:
        end = min(start + next(sizes), 330)
        batch, out = batch_of([Chunk(pages, range(start, end))]), poisoned(end - start, 15)
        buffers = [rows_of(each[start:end]) for each in values]
        rows, latent_rows = IndexerRows(*buffers[:3]), LatentRows(*buffers[3:])
        indexer.rotate_and_store(1, rows, norm, cos_sin_cache, batch)
        latents.rotate_and_store(1, latent_rows, cos_sin_cache, batch)
        latents.attend_selected(
            1, out, latent_rows, 0.3, select(indexer, shape, rows, batch), batch
        )
        parts.append(live(out))
        start = end
    return torch.cat(parts)


@cache
def baseline():
    return sparse_attention(CpuKernels(1, "portable"), [330])


@pytest.mark.parametrize(("thread_count", "chunk_sizes"), [(1, [100]), (5, [1, 1, 2, 7, 45])])
def test_every_path_gives_the_same_bits(kernels, thread_count, chunk_sizes):
    kernels.set_thread_count(thread_count)
    assert same_bits(sparse_attention(kernels, chunk_sizes), baseline())


def test_a_larger_top_k_changes_only_the_rows_that_see_more():
    larger = sparse_attention(CpuKernels(1), [330], top_k=271)
    assert same_bits(larger[:270], baseline()[:270])
    assert not same_bits(larger[270], baseline()[270])


def test_what_is_out_of_range_is_refused():
    kernels, shape = CpuKernels(1), SHAPES[0]
    indexer, latents = (
        kernels.indexer_cache(shape, 1),
        kernels.latent_cache(LatentShape(2, 1, 1, 2), 1),
    )
    rows = IndexerRows(*(poisoned(2, width) for width in widths(shape)))
    latent_rows = LatentRows(*(poisoned(2, width) for width in (1, 2, 1, 2)))
    batch, norm = batch_of([Chunk([0], range(2))]), LayerNorm(*torch.ones(2, 3), 1)
    with pytest.raises(ValueError, match="slot"):
        indexer.rotate_and_store(
            1, rows, norm, torch.ones(2, 2), replace(batch, slots=int32([0, -2]))
        )
    with pytest.raises(ValueError, match="page"):
        select(indexer, shape, rows, batch_of([Chunk([1], range(2))]))
    with pytest.raises(ValueError, match="row counts"):
        indexer.select(1, int32([0])[None], rows, batch)
    for slots, message in [([0, 16], "slot"), ([0, NO_SLOT], "slot"), ([0], "row counts")]:
        with pytest.raises(ValueError, match=message):
            latents.attend_selected(1, poisoned(2, 1), latent_rows, 1, int32(slots)[:, None], batch)
