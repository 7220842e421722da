"""Matmuls, look-ups, norms and gathers against the reference."""

import weakref

import pytest
import torch
from torch.testing import assert_close

from staffel_kernels.cpu import CpuKernels
from staffel_kernels.reference import ReferenceKernels
from tests.kernels.buffers import int32, live, poisoned, rows_of, same_bits

REFERENCE = ReferenceKernels()
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [(1, 1), (15, 7), (17, 33), (64, 32), (101, 130)]  # outputs, inputs
ROW_COUNTS = [*range(10), 13, 49, 101]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_bias", [False, True])
def test_matrix(kernels: CpuKernels, dtype: torch.dtype, has_bias: bool) -> None:
    for outputs, inputs in SHAPES:
        weight = torch.randn(outputs, inputs).to(dtype)
        bias = torch.randn(outputs).to(dtype) if has_bias else None
        matrix = kernels.matrix(weight, bias)
        for count in ROW_COUNTS:
            x = rows_of(torch.randn(count, inputs))
            out, expected = poisoned(count, outputs), poisoned(count, outputs)
            matrix.matmul(out, x)
            REFERENCE.matrix(weight, bias).matmul(expected, x)
            assert_close(live(out), live(expected), atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("gate_dtype", "up_dtype"), [*zip(DTYPES, DTYPES, strict=True), (torch.bfloat16, torch.float16)]
)
def test_swiglu(kernels: CpuKernels, gate_dtype: torch.dtype, up_dtype: torch.dtype) -> None:
    for outputs, inputs in SHAPES:
        gate, up = torch.randn(2, outputs, inputs) / inputs**0.5
        gate, up = gate.to(gate_dtype), up.to(up_dtype)
        swiglu = kernels.swiglu(gate, up)
        for count in ROW_COUNTS:
            x = rows_of(torch.randn(count, inputs))
            out, expected = poisoned(count, outputs), poisoned(count, outputs)
            swiglu.matmul(out, x)
            REFERENCE.swiglu(gate, up).matmul(expected, x)
            assert_close(live(out), live(expected), atol=1e-5, rtol=1e-5)


def test_silu_is_accurate_over_its_whole_range(kernels: CpuKernels) -> None:
    x = torch.cat([torch.linspace(-120, 120, 5001), torch.tensor([-1e6, 1e6])])[:, None]
    out = poisoned(*x.shape)
    kernels.swiglu(torch.ones(1, 1), torch.ones(1, 1)).matmul(out, rows_of(x))
    exact = x.double().sigmoid() * x.double() ** 2
    assert_close(live(out).double(), exact, atol=1e-25, rtol=4e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_look_up_returns_every_16_bit_number(kernels: CpuKernels, dtype: torch.dtype) -> None:
    weight = torch.arange(-(2**15), 2**15).short().view(dtype).view(256, 256)
    token_ids = torch.randperm(256).int()
    out = poisoned(256, 256)
    kernels.matrix(weight).look_up(out, token_ids)
    assert_close(live(out), weight[token_ids].float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_look_up_in_an_odd_strided_matrix(kernels: CpuKernels, dtype: torch.dtype) -> None:
    weight = torch.randn(19, 45).to(dtype).T
    out = poisoned(4, 19)
    kernels.matrix(weight).look_up(out, int32([44, 0, 17, 44, -1]))
    assert same_bits(live(out), weight[[44, 0, 17, 44]].float())


def test_packing_lets_go_of_the_source(kernels: CpuKernels) -> None:
    weight, bias = torch.ones(32, 1), torch.ones(32)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (weight, bias)]
    matrix = kernels.matrix(weight, bias)
    del weight, bias
    assert [storage() for storage in storages] == [None, None]
    out = poisoned(1, 32)
    matrix.matmul(out, rows_of(torch.ones(1, 1)))
    assert (live(out) == 2).all()


@pytest.mark.parametrize("has_delta", [False, True])
def test_add_rms_norm(kernels: CpuKernels, has_delta: bool) -> None:
    for count, width in [(0, 8), (1, 1), (3, 15), (9, 64), (37, 131)]:
        start, weight = torch.randn(count, width), torch.randn(width)
        delta = rows_of(torch.randn(count, width)) if has_delta else None
        results = []
        for backend in (kernels, REFERENCE):
            out, residual = poisoned(count, width), rows_of(start)
            backend.add_rms_norm(out, residual, delta, weight, 0.01, 0.7, 1.3)
            results.append((live(out), live(residual)))
        assert_close(*results)


def test_a_norm_in_two_kernels(kernels: CpuKernels) -> None:
    for count, width in [(0, 8), (1, 1), (3, 15), (37, 131)]:
        start, weight = torch.randn(count, width), torch.randn(width)
        results = []
        for backend in (kernels, REFERENCE):
            x, mean_squares = rows_of(start), poisoned(count, 1)
            backend.sum_squares(mean_squares, x, 0.3)
            backend.norm_rows(x, mean_squares, weight, 0.01)
            results.append((live(mean_squares), live(x)))
        assert_close(*results)


def test_gather_rows(kernels: CpuKernels) -> None:
    x, out = torch.randn(9, 21), poisoned(3, 21)
    kernels.gather_rows(out, rows_of(x), int32([8, 0, 8, -1]))
    assert same_bits(live(out), x[[8, 0, 8]])
