"""Sparse, windowed and recurrent layers on one padded graph, each with its own KV group."""

from array import array

import pytest
import torch
from torch.testing import assert_close

from staffel_engine.contracts.step import Capacity
from staffel_engine.runner.model_runner import empty_batch
from staffel_kernels.cuda import TritonKernels
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.caches import (
    Convolution,
    IndexerRows,
    LatentRows,
    LayerNorm,
    Recurrence,
)
from staffel_kernels.interface.sampling import Sampling
from staffel_kernels.interface.shapes import (
    NO_PAGE,
    AttentionShape,
    IndexerShape,
    LatentShape,
    RecurrentShape,
)
from staffel_kernels.interface.step import Joined, StepInput
from tests.kernels.buffers import random_cos_sin_cache, read_blocks, write_blocks
from tests.kernels.cuda.comparing import REFERENCE, noise, placed

CAPACITY = Capacity(page_count=3, context_tokens=32, step_tokens=24, max_sequences=3)


class Hybrid:
    """Three unconnected layers, whose inputs are fixed noise."""

    def __init__(self, kernels):
        torch.manual_seed(0)
        self.kernels, self.runner = kernels, kernels.graph_runner(empty_batch(CAPACITY), 3)
        self.caches = [
            kernels.indexer_cache(IndexerShape(1, 8, 8, 5), 3),
            kernels.latent_cache(LatentShape(1, 2, 8, 4), 3),
            kernels.kv_cache(AttentionShape(1, 2, 1, 8, window=3), 3),
            kernels.recurrent_cache(RecurrentShape(1, 2, 1, 4, 8, "delta"), 3, 3),
        ]
        for cache in self.caches:
            write_blocks(cache, dict.fromkeys(range(3), b"\xff" * cache.blocks.block_bytes))
        self.index = IndexerRows(*map(self.rows, (64, 8, 8)))
        self.latents = LatentRows(*map(self.rows, (16, 8, 8, 4)))
        self.qkv, self.x, self.mixed, self.gates, *self.outs = map(
            self.rows, (32, 24, 24, 4, 16, 16, 16)
        )
        self.selected = placed(kernels, torch.zeros(24, 5, dtype=torch.int32))
        self.cos_sin_cache = placed(kernels, random_cos_sin_cache(32, 4))
        self.norm = LayerNorm(*placed(kernels, noise(2, 8)), 1e-6)
        self.convolution = placed(kernels, Convolution(noise(4, 24), noise(24)))
        self.recurrence = placed(kernels, Recurrence(-torch.rand(2), noise(2)))
        self.runner.prepare(self.forward, lambda: None, None, None)

    def rows(self, width):
        return Rows(placed(self.kernels, noise(24, width)), self.runner.batches[0].token_count)

    def forward(self):
        (indexer, latent, windowed, recurrent), batches = self.caches, self.runner.batches
        indexer.rotate_and_store(0, self.index, self.norm, self.cos_sin_cache, batches[0])
        indexer.select(0, self.selected, self.index, batches[0])
        latent.rotate_and_store(0, self.latents, self.cos_sin_cache, batches[0])
        latent.attend_selected(0, self.outs[0], self.latents, 0.3, self.selected, batches[0])
        windowed.rotate_and_store(0, self.qkv, None, batches[1])
        windowed.attend(0, self.outs[1], self.qkv, 0.3, batches[1])
        recurrent.convolve(0, self.mixed, self.x, self.convolution, batches[2])
        recurrent.scan(0, self.outs[2], self.mixed, self.gates, self.recurrence, batches[2])


@pytest.mark.full
def test_a_graph_captured_on_an_empty_batch_serves_smaller_steps(device):
    models = Hybrid(TritonKernels(device, False, torch.float32, [24])), Hybrid(REFERENCE)
    for cache in models[0].caches:
        assert set(b"".join(read_blocks(cache, range(3)))) == {0xFF}
    first, second = StepInput([Joined(slot, Sampling(), 1) for slot in (2, 0)]), StepInput()
    for group, (long, short) in enumerate([([2, 0], [1]), ([0, 1], [2]), ([1], [NO_PAGE])]):
        first.set_pages(2, 0, array("i", long), group)
        first.set_pages(0, 0, array("i", short), group)
    first.add_chunk(2, 0, array("i", [0] * 17))
    first.add_chunk(0, 0, array("i", [0] * 2))
    second.set_pages(2, 1, array("i", [NO_PAGE]), 2)
    second.add_decodes([0, 2], [2, 17], [0, 0])
    for step in (first, second):
        key_ropes = noise(24, 4)  # new ones, because the reference rotates them in place
        for model in models:
            model.latents.key_ropes.values.copy_(key_ropes)
            model.runner.forward(step)
        for ours, theirs in zip(*(model.outs for model in models), strict=True):
            assert_close(ours.values.cpu(), theirs.values, atol=0.01, rtol=0.01)
