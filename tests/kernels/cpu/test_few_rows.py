"""One or two rows read several panels side by side, and keep the bits that they have in a batch."""

import pytest
import torch

from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.shapes import Routing
from staffel_kernels.interface.weights import ExpertWeights
from tests.kernels.buffers import same_bits
from tests.kernels.cpu.test_experts import mix, route
from tests.kernels.cpu.test_quantised import products
from tests.kernels.instruction_sets import each_instruction_set
from tests.kernels.weights import with_outliers

INPUTS, BATCH_ROWS = 170, 20  # a whole int16 group and a padded one


@each_instruction_set
@pytest.mark.parametrize("kind", ["float32", "int16"])
@pytest.mark.parametrize("packed", [False, True])
def test_every_number_of_panels(instruction_set, kind, packed):
    torch.manual_seed(0)
    kernels = CpuKernels(2, instruction_set, kind, packed=packed)
    x = torch.randn(BATCH_ROWS, INPUTS)
    for width in range(13, 320, 32):
        gate, up = with_outliers(width, INPUTS), with_outliers(width, INPUTS)
        for layer in kernels.matrix(up, torch.randn(width)), kernels.swiglu(gate, up):
            expected = products(layer, x, width)
            assert same_bits(products(layer, x[:1], width), expected[:1])
            assert same_bits(products(layer, x[:2], width), expected[:2])


@each_instruction_set
@pytest.mark.parametrize("first_dtype", [torch.bfloat16, torch.float32])
def test_experts_that_are_cut_to_suit_another_format_or_height(instruction_set, first_dtype):
    torch.manual_seed(0)
    kernels = CpuKernels(1, instruction_set, "int16")
    weights = [
        ExpertWeights(*(with_outliers(128, 128).to(dtype) for _ in range(3)))
        for dtype in [first_dtype, *[torch.bfloat16] * 7]
    ]
    x, logits = torch.randn(BATCH_ROWS, 128), torch.randn(BATCH_ROWS, len(weights))
    logits[:, 1] = 9  # every row chooses this expert, and few choose each other one

    def first_rows(count):
        topk = route(kernels, logits[:count], None, Routing(3, "softmax", True))
        return mix(kernels, weights, 0, x[:count], topk)

    expected = first_rows(BATCH_ROWS)
    for count in range(1, 6):
        assert same_bits(first_rows(count), expected[:count])
