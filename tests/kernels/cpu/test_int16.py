"""int16 products: how close they are, and that no input overflows their sums."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.shapes import Routing
from staffel_kernels.interface.weights import ExpertWeights
from staffel_kernels.reference import ReferenceKernels
from tests.kernels import weights as made
from tests.kernels.buffers import same_bits
from tests.kernels.cpu.test_experts import int4, mix, route
from tests.kernels.cpu.test_packed import unpacked
from tests.kernels.cpu.test_quantised import products
from tests.kernels.instruction_sets import INSTRUCTION_SETS, each_instruction_set

GROUP = 128
PORTABLE = CpuKernels(1, "portable", "int16", packed=False)


@pytest.fixture(params=INSTRUCTION_SETS)
def kernels(request):
    return CpuKernels(3, request.param, "int16", packed=True)


def product(kernels, weight, x):
    return products(kernels.matrix(weight), x, len(weight))


def group_norms(values):
    return torch.stack([group.norm(dim=1) for group in values.double().split(GROUP, 1)], 1)


def assert_near(actual, weight, x, share=1e-4):
    """The error is a share of the largest result that each group's norms allow."""
    error = (actual - x.double() @ weight.double().T).abs()
    assert (error <= share * group_norms(x) @ group_norms(weight).T + 1e-30).all()


@each_instruction_set
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    outputs=st.integers(1, 200),
    inputs=st.integers(1, 300) | st.sampled_from([127, 128, 129, 1537]),
    count=st.integers(1, 20) | st.sampled_from([33, 50, 111]),
    make=st.sampled_from([made.trained, made.with_outliers]),
)
def test_a_row_is_close_and_has_the_same_bits_anywhere(
    instruction_set, outputs, inputs, count, make
):
    torch.manual_seed(inputs)
    weight, x = make(outputs, inputs), torch.randn(count, inputs)
    x[:, inputs // 2] *= 10 ** torch.randint(5, [count])
    actual = product(CpuKernels(3, instruction_set, "int16"), weight, x)
    assert_near(actual, weight, x, 2e-4)
    assert same_bits(actual[-1:], product(PORTABLE, weight, x[-1:]))


@pytest.mark.parametrize("width", [1, 2, 16, 17, 64, 100, GROUP])
def test_parallel_operands_at_their_limits_do_not_overflow(kernels, width):
    """Every bf16 significand is tried, so some weights are scaled to just below their limit."""
    signs = torch.randn(width).sign()
    weight = (torch.arange(128, 256)[:, None] * signs).bfloat16()
    x = torch.stack([signs, -signs])
    assert_near(product(kernels, weight, x), weight, x)


@pytest.mark.parametrize("power", [-40, 0, 50])
def test_the_error_does_not_depend_on_the_size(kernels, power):
    weight, x = made.trained(40, 300) * 2.0**-power, torch.randn(9, 300) * 2.0**power
    assert_near(product(kernels, weight, x), weight, x)


def test_zeros_and_numbers_too_small_to_square_stay_small(kernels):
    weight, x = made.trained(4, 200), torch.randn(3, 200)
    weight[0], weight[1], x[0], x[1] = 0, 1e-40, 0, 1e-30
    actual = product(kernels, weight, x)
    assert not actual[0].any()
    assert_close(actual[:2], torch.zeros(2, 4), atol=1e-20, rtol=0)
    assert_close(actual[:, :2], torch.zeros(3, 2), atol=1e-20, rtol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_shows_in_its_own_results_only(kernels, value):
    weight, x = made.trained(40, 300), torch.randn(11, 300)
    expected = product(kernels, weight, x)
    weight[7, 290], x[3, 5] = value, value
    expected[:, 7], expected[3] = torch.nan, torch.nan
    assert_close(product(kernels, weight, x), expected, atol=0, rtol=0, equal_nan=True)


def test_only_the_smallest_weights_of_a_group_are_rounded(kernels):
    weight = made.with_outliers(70, 3 * GROUP)
    error = (unpacked(kernels.matrix(weight), weight.shape) - weight).abs()
    norms = group_norms(weight).repeat_interleave(GROUP, 1)
    assert not error[weight.abs() > norms / 60].any()
    assert (error <= norms / 16_000).all()


def test_packing_saves_a_quarter():
    weight = made.random_bits(64, 512)
    for packed, bits in (True, 12.125), (False, 16.125):
        (kernels := CpuKernels(1, products="int16", packed=packed)).matrix(weight)
        assert 8 * kernels.weight_bytes == bits * weight.numel()


@pytest.mark.parametrize("row_count", [0, 1, 5, 131])
@pytest.mark.parametrize(("width", "mlp_size"), [(160, 32), (32, 288)])
def test_experts_are_close_beside_those_of_other_formats(kernels, row_count, width, mlp_size):
    trained = made.trained
    weights = [
        ExpertWeights(up(mlp_size, width), up(mlp_size, width), down(width, mlp_size))
        for up, down in [(trained, trained), (int4, trained), (trained, int4), (trained, trained)]
    ]
    x = torch.randn(row_count, width)
    topk = route(kernels, torch.randn(row_count, 5), None, Routing(3, "softmax", True))
    actual, expected = (mix(each, weights, 1, x, topk) for each in (kernels, ReferenceKernels()))
    assert (actual - expected).norm() <= 3e-4 * expected.norm()
    assert same_bits(actual, mix(PORTABLE, weights, 1, x, topk))
