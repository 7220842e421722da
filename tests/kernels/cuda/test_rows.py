"""Gates, the soft cap and the norm of shared rows against the reference."""

import pytest
import torch
from torch.testing import assert_close

from staffel_kernels.cuda import TritonKernels
from tests.kernels.cuda.comparing import (
    assert_matches_reference,
    blank,
    given,
    noise,
    placed,
    taken,
)

WIDTH = 1031


@pytest.mark.parametrize("function", ["silu", "gelu", "sigmoid"])
@pytest.mark.parametrize(("width", "dtype"), [(WIDTH, None), (1, torch.float32)])
def test_gate(device, function, width, dtype):
    values, gates = noise(3, WIDTH), noise(3, width) * 2
    gates[0, 0] = -256

    def compute(kernels):
        kernels.gate(x := given(kernels, values), given(kernels, gates, dtype), function)
        yield taken(x)

    assert_matches_reference(TritonKernels(device), compute)


def test_soft_cap(device):
    kernels, values = TritonKernels(device), torch.randn(3, WIDTH) * 40
    values[0, :3] = torch.tensor([1e30, -1e30, 0])
    kernels.soft_cap(logits := given(kernels, values, torch.float32), 30)
    assert_close(taken(logits), 30 * torch.tanh(values / 30), atol=2e-5, rtol=0)


def test_the_norm_of_rows_that_ranks_share(device):
    values, weight = noise(3, WIDTH), noise(WIDTH)

    def compute(kernels):
        x, squares = given(kernels, values), blank(kernels, 3, 1, torch.float32)
        kernels.sum_squares(squares, x, 0.4 / WIDTH)
        kernels.norm_rows(x, squares, placed(kernels, weight), 0.3)
        return taken(squares), taken(x)

    assert_matches_reference(TritonKernels(device), compute)
