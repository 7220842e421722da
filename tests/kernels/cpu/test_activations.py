"""Gates, the soft cap and the activations of gated MLPs."""

import pytest
import torch
from torch.testing import assert_close

from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.shapes import Activation
from staffel_kernels.reference import ReferenceKernels
from tests.kernels.buffers import live, poisoned, rows_of, same_bits

SHAPES = [(0, 5), (1, 1), (3, 15), (131, 77), (2, 8209)]  # rows, width


def check(kernels, compute, atol=1e-5):
    """Compares with the reference, and bit for bit with one thread of the portable build."""
    actual, portable, expected = map(
        compute, (kernels, CpuKernels(1, "portable"), ReferenceKernels())
    )
    assert_close(actual, expected, atol=atol, rtol=1e-5)
    assert same_bits(actual, portable)
    assert actual.numel() < 1000 or not same_bits(actual, expected)


@pytest.mark.parametrize("function", ["silu", "gelu", "sigmoid"])
@pytest.mark.parametrize(("count", "width"), SHAPES)
def test_gate(kernels, function, count, width):
    start, gates = torch.randn(count, width), torch.randn(count, width) * 4
    gates[:, 1:3] *= 1000

    def gated(backend):
        wide, narrow = rows_of(start), rows_of(start)
        backend.gate(wide, rows_of(gates), function)
        backend.gate(narrow, rows_of(gates[:, :1]), function)
        return torch.cat([live(wide), live(narrow)])

    check(kernels, gated)


@pytest.mark.parametrize(("count", "width"), SHAPES)
def test_soft_cap(kernels, count, width):
    start = torch.randn(count, width) * 20
    start[:, 1:2], start[:, 2:3], start[:, 3:4] = torch.inf, -torch.inf, 1e-3

    def capped(backend):
        logits = rows_of(start)
        backend.soft_cap(logits, 30)
        return live(logits)

    check(kernels, capped)


@pytest.mark.parametrize("activation", [Activation("gelu"), Activation("clamped", 1.702, 1.5)])
def test_gated_mlp(kernels, activation):
    weights, x = (torch.randn(2, 37, 21) / 3).bfloat16(), torch.randn(53, 21)

    def activated(backend):
        out = poisoned(53, 37)
        backend.swiglu(*weights, activation).matmul(out, rows_of(x))
        return live(out)

    check(kernels, activated)


def test_gates_that_do_not_fit_are_refused():
    kernels = CpuKernels(1)
    with pytest.raises(ValueError, match="gates must be"):
        kernels.gate(poisoned(2, 4), poisoned(2, 2), "silu")
    with pytest.raises(ValueError, match="row counts"):
        kernels.gate(poisoned(2, 4), poisoned(1, 4), "silu")
