"""bf16 matmuls run where the processor has the instruction, and are refused where it has not."""

from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from staffel_kernels.cpu import CpuKernels
from staffel_kernels.cpu.packer import Products
from tests.kernels.buffers import int32, live, poisoned, rows_of, same_bits
from tests.kernels.cpu.test_batch_invariance import PROMPT, prompt_logits
from tests.kernels.instruction_sets import needs_bf16_dot


def test_they_are_refused_without_the_instruction():
    with pytest.raises(ValueError, match="AVX512-BF16"):
        CpuKernels(1, "portable", products="bf16")


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (9, 33, 7), (70, 50, 130)])
@needs_bf16_dot
def test_they_are_the_matmuls_of_rounded_rows(rows, outputs, inputs):
    kernels = CpuKernels(3, products="bf16")
    gate, up = torch.randn(2, outputs, inputs).bfloat16()
    x, out = torch.randn(rows, inputs), poisoned(rows, outputs)
    gated, upped = (x.bfloat16().float() @ weight.float().T for weight in (gate, up))
    kernels.matrix(gate).matmul(out, rows_of(x))
    assert_close(live(out), gated, atol=1e-4, rtol=1e-5)
    kernels.swiglu(gate, up).matmul(out, rows_of(x))
    assert_close(live(out), torch.nn.functional.silu(gated) * upped, atol=1e-3, rtol=1e-4)
    embedded = poisoned(outputs, inputs)
    kernels.matrix(gate).look_up(embedded, int32(range(outputs)))
    assert same_bits(live(embedded), gate.float())


@needs_bf16_dot
def test_their_bits_are_fixed_but_are_not_the_others():
    def logits(threads, chunk_size, crowd_size=0, products="bf16"):
        kernels = CpuKernels(threads, products=products)
        return prompt_logits(kernels, [chunk_size] * (len(PROMPT) // chunk_size), crowd_size)

    assert same_bits(logits(1, 530), logits(3, 10, crowd_size=3))
    assert not same_bits(logits(1, 530), logits(1, 530, products="float32"))
    assert len({CpuKernels(1, products=each).numerics_id for each in get_args(Products)}) == 3
