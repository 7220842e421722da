"""The latent cache, and the kernels that work head by head, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from staffel_kernels.interface.caches import LatentRows
from staffel_kernels.interface.shapes import LatentShape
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
    scattered_pages,
)
from tests.kernels.cpu.test_attention import STEPS

SHAPES = [
    LatentShape(layer_count=2, head_count=1, latent_size=1, rope_size=2),
    LatentShape(layer_count=2, head_count=5, latent_size=37, rope_size=6),
    LatentShape(layer_count=3, head_count=50, latent_size=8, rope_size=40),
    LatentShape(layer_count=2, head_count=2, latent_size=512, rope_size=64),
]


def attend(cache, values, cos_sin_cache, chunks):
    rows, batch = LatentRows(*map(rows_of, values)), batch_of(chunks)
    out = poisoned(*values[0].shape)
    cache.rotate_and_store(1, rows, cos_sin_cache, batch)
    cache.attend(1, out, rows, 0.1, batch)
    return live(out)


@pytest.mark.parametrize("shape", SHAPES)
def test_ragged_steps_over_scattered_pages(kernels, shape):
    pages = scattered_pages([263, 3, 36])
    page_count = sum(map(len, pages))
    cos_sin_cache = random_cos_sin_cache(263, shape.rope_size)
    caches = [backend.latent_cache(shape, page_count) for backend in (kernels, ReferenceKernels())]
    for cache in caches:
        poison_pages(cache, shape, page_count)
    sizes = [shape.latent_size, shape.rope_size]
    widths = [shape.head_count * size for size in sizes] + sizes
    for step in STEPS:
        chunks = list(map(Chunk, pages, step))
        values = [torch.randn(sum(map(len, step)), width) for width in widths]
        actual, expected = (attend(cache, values, cos_sin_cache, chunks) for cache in caches)
        assert_close(actual, expected, atol=2e-5, rtol=1e-5)
    assert read_blocks(caches[0], range(page_count)) == read_blocks(caches[1], range(page_count))


@pytest.mark.parametrize("row_count", [0, 1, 53])
@pytest.mark.parametrize(("heads", "outputs", "inputs"), [(1, 1, 1), (3, 37, 10), (4, 5, 70)])
def test_head_matrices_and_norms(kernels, row_count, heads, outputs, inputs):
    weights, norms = torch.randn(heads, inputs, outputs).bfloat16().mT, torch.randn(heads, inputs)
    x = torch.randn(row_count, heads * inputs + 3)

    def results(backend):
        out, normed = poisoned(row_count, heads * outputs), rows_of(x)
        backend.head_matrices(weights).matmul(out, rows_of(x[:, 3:]))
        backend.norm_heads(normed, norms, 1e-2)
        return live(out), live(normed)

    assert_close(results(kernels), results(ReferenceKernels()), atol=1e-5, rtol=1e-5)
