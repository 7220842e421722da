"""Routing, grouped matmuls and INT4 against the reference."""

import pytest
import torch
from torch.testing import assert_close

from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.shapes import SILU, Activation, Routing
from staffel_kernels.interface.weights import ExpertWeights, TopK
from staffel_kernels.reference import ReferenceKernels
from tests.kernels.buffers import SPARE_ROWS, int32, live, poisoned, rows_of
from tests.kernels.quantised import random_quantised

ROUTINGS = [
    (1, Routing(1, "softmax", normalise=False)),
    (7, Routing(7, "softmax", normalise=True)),
    (33, Routing(4, "softmax", normalise=False)),
    (384, Routing(8, "sigmoid", normalise=True, scale=2.827)),
    (40, Routing(5, "sigmoid", normalise=True, group_count=8, top_k_groups=3)),
]


def route(kernels, logits, bias, routing, scales=None):
    shape = len(logits) + SPARE_ROWS, routing.top_k
    topk = TopK(torch.full(shape, -1, dtype=torch.int32), torch.full(shape, torch.nan))
    kernels.route(topk, rows_of(logits), bias, routing, scales)
    assert (topk.ids[len(logits) :] == -1).all()
    return topk


def int4(outputs, inputs):
    return random_quantised("int4", outputs, inputs)


def bf16(outputs, inputs):
    return (torch.randn(outputs, inputs) / 4).bfloat16()


def mix(kernels, weights, first, x, topk, base=None, activation=SILU):
    out = poisoned(*x.shape) if base is None else rows_of(base)
    experts = kernels.experts(weights, first, activation=activation)
    experts.forward(out, rows_of(x), topk, add=base is not None)
    return live(out)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("expert_count", "routing"), ROUTINGS)
def test_routing(kernels, expert_count, routing, has_bias):
    logits = torch.randn(37, expert_count) * 2
    logits[0] = 0  # all tie
    bias = torch.randn(expert_count) / 4 if has_bias else None
    actual, expected = (route(k, logits, bias, routing) for k in (kernels, ReferenceKernels()))
    assert torch.equal(actual.ids, expected.ids)
    assert_close(actual.weights, expected.weights, equal_nan=True)


def test_routing_with_a_scale_for_each_expert(kernels):
    arguments = torch.randn(19, 33), None, Routing(4, "softmax", True, 1.5), torch.randn(33)
    actual, expected = (route(k, *arguments) for k in (kernels, ReferenceKernels()))
    assert torch.equal(actual.ids, expected.ids)
    assert_close(actual.weights, expected.weights, equal_nan=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("expert_count", "routing"), ROUTINGS)
def test_broken_logits_still_choose_distinct_experts(kernels, expert_count, routing, value):
    chosen = route(kernels, torch.full((1, expert_count), value), None, routing).ids[0].tolist()
    assert len(set(chosen) & set(range(expert_count))) == routing.top_k


@pytest.mark.parametrize("ids", [[[0]], [[1]], [[1, 0], [0, 1]], [[0] * 20] * 2], ids=len)
@pytest.mark.parametrize("makes", [(bf16, int4), (int4, bf16)])
def test_experts_may_differ_in_format_and_be_chosen_twice(kernels, makes, ids):
    weights = [ExpertWeights(*(make(256, 256) for _ in range(3))) for make in makes]
    ids, x = int32(ids + ids[:1] * SPARE_ROWS), torch.randn(len(ids), 256) / 8
    topk = TopK(ids, torch.ones(ids.shape))
    actual = mix(kernels, weights, 0, x, topk)
    parts = (TopK(column[:, None], torch.ones(len(ids), 1)) for column in ids.T)
    expected = sum(mix(ReferenceKernels(), weights, 0, x, part) for part in parts)
    assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("row_count", [0, 1, 5, 131])
@pytest.mark.parametrize(("make", "width", "mlp_size"), [(bf16, 37, 19), (int4, 96, 32)])
@pytest.mark.parametrize("held", [range(5), range(2, 4)])
def test_experts(kernels, row_count, make, width, mlp_size, held):
    shapes = [(mlp_size, width), (mlp_size, width), (width, mlp_size)]
    weights = [ExpertWeights(*(make(*shape) for shape in shapes)) for _ in held]
    x, base = torch.randn(2, row_count, width)
    topk = route(kernels, torch.randn(row_count, 5), None, Routing(3, "softmax", True))
    for start in (None, base):
        actual, expected = (
            mix(backend, weights, held.start, x, topk, start)
            for backend in (kernels, ReferenceKernels())
        )
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activation", [Activation("gelu"), Activation("clamped", 1.702, 1.5)])
@pytest.mark.parametrize(("make", "width", "mlp_size"), [(bf16, 37, 19), (int4, 96, 32)])
def test_experts_with_biases_and_other_activations(kernels, activation, make, width, mlp_size):
    shapes = [(mlp_size, width), (mlp_size, width), (width, mlp_size)]
    weights = [
        ExpertWeights(
            *(make(*shape) for shape in shapes),
            biases=dtype and tuple(torch.randn(outputs).to(dtype) for outputs, _ in shapes),
        )
        for dtype in (torch.bfloat16, torch.float16, None, torch.float32)
    ]
    x = torch.randn(71, width)
    topk = route(kernels, torch.randn(71, 5), None, Routing(3, "softmax", True))
    actual, expected = (
        mix(backend, weights, 1, x, topk, activation=activation)
        for backend in (kernels, ReferenceKernels())
    )
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_what_does_not_fit_is_refused():
    kernels = CpuKernels(1)
    with pytest.raises(ValueError, match="3 of 2 eligible"):
        route(kernels, torch.ones(1, 2), None, Routing(3, "softmax", True))
    with pytest.raises(ValueError, match="one MLP size"):
        kernels.experts([ExpertWeights(bf16(4, 8), bf16(4, 8), bf16(8, 5))])
    with pytest.raises(ValueError, match="bias must be"):
        kernels.experts([ExpertWeights(bf16(4, 8), bf16(4, 8), bf16(8, 4), (torch.ones(4),) * 3)])
