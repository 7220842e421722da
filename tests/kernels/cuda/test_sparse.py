"""The sparse indexer, and attention over the tokens that it selects, against the reference."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from staffel_kernels.cuda import TritonKernels, paged_attention, token_selection, work_items
from staffel_kernels.cuda.tiles import sparse_tiling
from staffel_kernels.interface.caches import IndexerRows, LatentRows, LayerNorm
from staffel_kernels.interface.shapes import NO_SLOT, IndexerShape, LatentShape
from tests.kernels.buffers import (
    NO_PAGE,
    SPARE_ROWS,
    Chunk,
    batch_of,
    int32,
    random_cos_sin_cache,
    read_blocks,
    scattered_pages,
    write_blocks,
)
from tests.kernels.cuda.attending import Step
from tests.kernels.cuda.comparing import (
    REFERENCE,
    assert_matches_reference,
    blank,
    given,
    noise,
    placed,
    taken,
)

INDEXER = IndexerShape(layer_count=2, head_count=3, head_size=22, top_k=19)
LATENT = LatentShape(layer_count=2, head_count=3, latent_size=20, rope_size=6)


def cache_of(kernels, pages):
    cache = kernels.indexer_cache(INDEXER, len(pages))
    write_blocks(cache, dict(enumerate(map(bytes, pages.bfloat16().view(torch.uint8).numpy()))))
    return cache


def rows_of(kernels, queries, keys, weights):
    weights = given(kernels, weights, torch.float32)
    return IndexerRows(given(kernels, queries), given(kernels, keys), weights)


def test_keys_are_normalised_rotated_and_stored(device):
    pages, values = noise(2, 2, 16, 22), (noise(3, 66), noise(3, 22) + 1, noise(3, 3))
    weight, bias, cos_sin_cache = noise(22), noise(22), random_cos_sin_cache(18, 6)
    batch = batch_of([Chunk([1, 0], range(15, 18))])
    batch.slots[1] = NO_SLOT

    def compute(kernels):
        cache, rows = cache_of(kernels, pages), rows_of(kernels, *values)
        norm = LayerNorm(placed(kernels, weight), placed(kernels, bias), 0.1)
        cache.rotate_and_store(
            1, rows, norm, placed(kernels, cos_sin_cache), placed(kernels, batch)
        )
        yield taken(rows.queries)
        yield torch.frombuffer(bytearray().join(read_blocks(cache, [0, 1])), dtype=torch.bfloat16)

    assert_matches_reference(TritonKernels(device), compute)


@pytest.mark.parametrize("kind", ["random", "ties", "close"])
def test_selection(device, kind, monkeypatch):
    monkeypatch.setattr(token_selection, "_SCRATCH_RANKS", 4 * 144)
    monkeypatch.setattr(token_selection, "_SCORING_PROGRAMS", 4)
    monkeypatch.setattr(token_selection, "_SELECTED_AT_ONCE", 64)
    spans = [range(140, 142), range(1), range(18, 21)]
    chunks = list(map(Chunk, scattered_pages([span.stop for span in spans]), spans))
    pages, queries, weights = noise(12, 2, 16, 22), noise(6, 66), noise(6, 3)
    if kind == "ties":  # whole numbers, and zeros of both signs
        pages, queries, weights = (each.round() for each in (pages / 2, queries / 2, weights))
    if kind == "close":  # scores that differ only in their last bits
        pages, queries, weights = (
            pages.mul(4).round(),
            torch.eye(22)[:3].flatten().repeat(6, 1),
            weights.sign(),
        )
        pages[..., 0] = 2**23
    for chunk in chunks:
        pages[chunk.pages[-1], :, (chunk.positions.stop - 1) % 16 + 1 :] = torch.nan

    def selection(kernels, count=6):
        selected = placed(kernels, int32(-7).repeat(6 + SPARE_ROWS, INDEXER.top_k))
        batch = placed(kernels, replace(batch_of(chunks), token_count=int32(count)))
        rows = rows_of(kernels, queries, noise(6, 22), weights)
        cache_of(kernels, pages).select(1, selected, rows, batch)
        return selected.cpu()

    assert torch.equal(selection(TritonKernels(device)), selection(REFERENCE))
    assert (selection(TritonKernels(device), count=0) == -7).all()


class SparseStep(Step):
    """Each row attends to at most 37 random tokens. The rest of its selection is poisoned."""

    def __init__(self, spans):
        super().__init__(LATENT, spans)
        self.selected = int32(NO_PAGE).repeat(len(self.rows[0]), 37)
        tokens = [(int32(chunk.pages), p) for chunk in self.chunks for p in chunk.positions]
        for row, (pages, position) in zip(self.selected, tokens, strict=True):
            chosen = torch.randperm(position + 1)[:37].sort().values
            row[: len(chosen)] = pages[chosen // 16] * 16 + chosen % 16

    def attend(self, kernels, cache, chunks=None, taking=slice(None)):
        rows = LatentRows(*(given(kernels, values[taking]) for values in self.rows))
        out = blank(kernels, int(rows.queries.count), self.width)
        batch, selected = (placed(kernels, e) for e in (self.batch(chunks), self.selected[taking]))
        cache.rotate_and_store(1, rows, placed(kernels, self.cos_sin_cache), batch)
        cache.attend_selected(1, out, rows, 0.4, selected, batch)
        return taken(out)


@pytest.fixture
def short_segments(monkeypatch):
    def tiling(*arguments):
        return replace(sparse_tiling(*arguments), keys=16, segment=32)

    monkeypatch.setattr(paged_attention, "sparse_tiling", tiling)


@pytest.mark.usefixtures("short_segments")
def test_attention_over_the_selection(device):
    step, kernels = SparseStep([range(90, 92), range(2)]), TritonKernels(device)
    actual, expected = (step.attend(each, step.cache(each)) for each in (kernels, REFERENCE))
    assert_close(actual, expected, atol=0.02, rtol=0.01)


@pytest.mark.usefixtures("short_segments")
def test_deterministic_bits_depend_on_neither_the_chunk_nor_the_split(device, monkeypatch):
    kernels, step = TritonKernels(device, True, torch.float32), SparseStep([range(63, 65)])
    cache, [chunk] = step.cache(kernels), step.chunks
    alone = [
        step.attend(kernels, cache, [Chunk(chunk.pages, chunk.positions[rows])], rows)
        for rows in (slice(1), slice(1, 2))
    ]
    monkeypatch.setattr(work_items, "SLOT_VALUES", 0)
    assert torch.equal(step.attend(kernels, cache), torch.cat(alone))
    assert not torch.equal(step.attend(REFERENCE, step.cache(REFERENCE)), torch.cat(alone))
