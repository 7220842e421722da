"""Matmuls whose inputs are divided (split-K) give the reference's result, and fit their buffers."""

import pytest
import torch
from hypothesis import given as for_any
from hypothesis import settings, strategies

from staffel_kernels.cuda import TritonKernels, experts, matrices, tiles
from staffel_kernels.cuda.grouped_weights import Form
from staffel_kernels.cuda.launcher import blocks
from staffel_kernels.cuda.tiles import MatmulTile
from staffel_kernels.interface.weights import ExpertWeights, TopK
from tests.kernels.buffers import SPARE_ROWS
from tests.kernels.cuda.comparing import (
    assert_matches_reference,
    blank,
    given,
    noise,
    placed,
    taken,
)
from tests.kernels.quantised import random_quantised
from tests.kernels.weights import with_outliers

MAKERS = {
    "plain": lambda *shape: noise(*shape).bfloat16() / 8,
    "packed": lambda *shape: with_outliers(*shape).clamp(-1, 1),
    "int4": lambda *shape: random_quantised("int4 with zero points", *shape),
    "fp4": lambda *shape: random_quantised("fp4", *shape),
}
TILES = [
    MatmulTile(16, 64, 128, 4, 4, parts=3),
    pytest.param(MatmulTile(16, 128, 256, 4, 2, parts=2), marks=pytest.mark.full),
    pytest.param(MatmulTile(128, 128, 64, 8, 3, parts=2), marks=pytest.mark.full),
]


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("form", MAKERS)
def test_divided_matmuls_match_the_reference_every_time(device, monkeypatch, form, tile):
    monkeypatch.setattr(matrices, "matmul_tiles", lambda *_: [tile])
    monkeypatch.setattr(experts, "expert_tiles", lambda *_: [tile])
    count, outputs, inputs, make = 18, 96, 544, MAKERS[form]
    gate, up, down = make(outputs, inputs), make(outputs, inputs), make(inputs, outputs)
    x, bias, shape = noise(count, inputs) / 4, noise(outputs).bfloat16(), (count + SPARE_ROWS, 1)
    topk = TopK(torch.randint(2, shape, dtype=torch.int32), torch.ones(shape))

    def compute(kernels):
        for linear in (kernels.matrix(gate, bias), kernels.swiglu(gate, up)):
            results = [blank(kernels, count, outputs) for _ in range(2)]
            for out in results:  # the first must leave the counts of ended parts at 0
                linear.matmul(out, given(kernels, x))
            assert torch.equal(*(taken(out) for out in results))
            yield taken(out)
        mixture = kernels.experts([ExpertWeights(gate, up, down), ExpertWeights(up, gate, down)])
        mixture.forward(out := blank(kernels, *x.shape), given(kernels, x), placed(kernels, topk))
        yield taken(out)

    assert_matches_reference(TritonKernels(device, packed=form == "packed"), compute)


def test_a_matmul_s_parts_fit_their_buffers(device, monkeypatch):
    launch = TritonKernels(device)._launch

    @settings(derandomize=True, database=None, deadline=None)
    @for_any(*(strategies.integers(1, most) for most in (400, 8000, 30_000, 300, 5000)))
    def check(count, outputs, inputs, rows, multiprocessors):
        monkeypatch.setattr(device, "multiprocessor_count", multiprocessors)
        form = Form(count, outputs, inputs, "int4")
        dense = tiles.matmul_tiles(launch, form, rows, False)
        grids = [(tile, count * blocks(rows, tile.rows)) for tile in dense]
        for tile in tiles.expert_tiles(launch, form, rows, count):
            grids.append((tile, min(count, rows) + rows // tile.rows))
        for tile, row_tiles in grids:
            split = row_tiles * blocks(outputs, tile.outputs) * (tile.parts > 1)
            assert split <= tiles.SPLIT_TILES
            assert split * tile.parts * tile.rows * tile.outputs <= tiles.SPLIT_VALUES

    check()
