"""Packed weights are smaller, and nothing else about them shows."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.weights import ExpertWeights, TopK
from tests.kernels import weights as made
from tests.kernels.buffers import int32, live, poisoned, rows_of, same_bits
from tests.kernels.instruction_sets import each_instruction_set


def both(instruction_set, products="float32"):
    return [CpuKernels(2, instruction_set, products, packed) for packed in (True, False)]


def unpacked(matrix, shape):
    """Read the weights back by look-up, whose scaling makes a signalling NaN quiet."""
    out = poisoned(*shape)
    matrix.look_up(out, int32(range(len(out.values))))
    return live(out)


def decoded_by_the_book(panels, outputs, inputs):
    """Decode the panels as packed.h describes them, with no arithmetic on the weights."""
    content, rows = panels.field[0].numpy(), []
    for at in content[: 8 * -(-outputs // 32)].view("<i8"):
        table, at, panel = content[at : at + 16].astype("<u2"), at + 16, []
        while True:
            run, at = int(content[at : at + 4].view("<u4")[0]), at + 4
            for row in content[at : at + 48 * run].reshape(-1, 48):
                indices = [*row[32:] & 15, *row[32:] >> 4]
                places = [c // 4 % 2 * 16 + c // 8 % 2 * 8 + c % 4 * 2 + c // 16 for c in range(32)]
                panel.append((table[indices] << 8 | row[:32])[places].tolist())
            at += 48 * run
            if len(panel) == inputs:
                break
            panel.append(content[at : at + 64].view("<u2").reshape(16, 2).T.flatten().tolist())
            at += 64
        rows += zip(*panel, strict=True)
    return torch.tensor(rows[:outputs]).to(torch.int16)


@each_instruction_set
@pytest.mark.parametrize("make", [made.every_pattern_in_order, made.every_pattern_as_an_outlier])
def test_every_bit_pattern_comes_back(instruction_set, make):
    weight, (packed, plain) = make(), both(instruction_set)
    if make is made.every_pattern_in_order:
        weight = weight.view(-1, 64)  # a panel then has eight high bytes
    matrices = packed.matrix(weight), plain.matrix(weight)
    assert packed.weight_bytes < plain.weight_bytes
    assert same_bits(*(unpacked(matrix, weight.shape) for matrix in matrices))
    decoded = decoded_by_the_book(matrices[0]._panels, *weight.shape)
    assert torch.equal(decoded, weight.view(torch.int16))


@each_instruction_set
@pytest.mark.parametrize("products", ["float32", "int16"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    outputs=st.integers(1, 100),
    inputs=st.integers(1, 300) | st.sampled_from([767, 768, 769, 1537]),  # around a strip
    count=st.sampled_from([1, 2, 3, 4, 6, 7, 8, 9, 33, 50, 88]),
    make=st.sampled_from([made.trained, made.with_outliers]),
)
def test_matmuls_have_the_same_bits(instruction_set, products, outputs, inputs, count, make):
    weight, other = make(2, outputs, inputs)
    down, x = make(inputs, outputs), rows_of(torch.randn(count, inputs))
    topk = TopK(int32(0).repeat(len(x.values), 1), torch.ones(len(x.values), 1))

    def results(kernels):
        matrix = kernels.matrix(weight)
        yield unpacked(matrix, weight.shape)
        for linear in (matrix, kernels.swiglu(weight, other), kernels.head_matrices(other[None])):
            linear.matmul(out := poisoned(count, outputs), x)
            yield live(out)
        experts = kernels.experts([ExpertWeights(weight, other, down)])
        experts.forward(out := poisoned(count, inputs), x, topk)
        yield live(out)

    packed, plain = (list(results(kernels)) for kernels in both(instruction_set, products))
    assert products == "int16" or same_bits(packed[0], weight.float())
    assert all(map(same_bits, packed, plain))
    assert not same_bits(packed[1], packed[3])


@pytest.mark.parametrize(
    ("make", "shape", "share"),
    [
        (made.trained, (512, 576), 0.752),
        (made.random_bits, (512, 576), 1),
        (made.trained, (32, 1), 1),
        (lambda *shape: made.trained(*shape).half(), (64, 64), 1),
    ],
)
def test_what_would_not_shrink_stays_as_it_is(make, shape, share):
    weight, (packed, plain) = make(*shape), both(None)
    assert same_bits(*(unpacked(each.matrix(weight), shape) for each in (packed, plain)))
    assert plain.weight_bytes == weight.nbytes
    assert packed.weight_bytes / weight.nbytes == pytest.approx(share, abs=0.002)
