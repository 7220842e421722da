"""Packed weights are smaller, and give what plain ones give in Triton's own matmul."""

import pytest
import torch

from staffel_kernels.cuda import TritonKernels, grouped_weights
from staffel_kernels.interface.weights import ExpertWeights, TopK
from tests.kernels import weights as made
from tests.kernels.buffers import SPARE_ROWS, int32
from tests.kernels.cuda.comparing import blank, given, noise, placed, taken

pytestmark = pytest.mark.full


def both(device):
    return [TritonKernels(device, deterministic=True, packed=packed) for packed in (True, False)]


def looked_up(kernels, weight):
    out = blank(kernels, *weight.shape)
    kernels.matrix(weight).look_up(out, placed(kernels, int32(range(len(weight)))))
    return out.values[: len(weight)].cpu()


@pytest.mark.parametrize("make", [made.every_pattern_in_order, made.every_pattern_as_an_outlier])
def test_every_bit_pattern_comes_back(device, make, monkeypatch):
    monkeypatch.setattr(grouped_weights, "_PACKED_AT_ONCE", 20_000)
    weight, (kernels, _) = make(), both(device)
    if make is made.every_pattern_as_an_outlier:
        weight = torch.cat([weight, made.trained(256, 192)], 1)
    found = looked_up(kernels, weight)
    assert kernels.weight_bytes < weight.nbytes
    # The look-up's scale may change a NaN's payload.
    assert torch.equal(found.isnan(), weight.isnan())
    assert torch.equal(*(each[~weight.isnan()].view(torch.int16) for each in (found, weight)))


@pytest.mark.parametrize(("count", "outputs", "inputs"), [(1, 64, 128), (18, 125, 190)])
def test_matmuls_have_the_same_bits(device, count, outputs, inputs):
    weight, other = made.with_outliers(2, outputs, inputs)
    expert = ExpertWeights(weight, other, made.with_outliers(inputs, outputs))
    x, shape = noise(count, 2 * inputs), (count + SPARE_ROWS, 1)
    topk = TopK(torch.randint(2, shape, dtype=torch.int32), torch.ones(shape))

    def results(kernels):
        for linear, heads in [
            (kernels.matrix(weight), 1),
            (kernels.swiglu(weight, other), 1),
            (kernels.head_matrices(torch.stack([weight, other])), 2),
        ]:
            out = blank(kernels, count, heads * outputs)
            linear.matmul(out, given(kernels, x[:, : heads * inputs]))
            yield taken(out)
        out, experts = blank(kernels, count, inputs), kernels.experts([expert] * 2)
        experts.forward(out, given(kernels, x[:, :inputs]), placed(kernels, topk))
        yield taken(out)

    packed, plain = both(device)
    products = [*results(packed)], [*results(plain)]
    if device.kind == "sm90":  # other cards sum packed weights in another order
        assert packed.numerics_id == plain.numerics_id
        assert all(map(torch.equal, *products))
    assert packed.weight_bytes < 0.95 * plain.weight_bytes
    assert torch.equal(looked_up(packed, weight), weight)


@pytest.mark.parametrize(("make", "share"), [(made.trained, 0.769), (made.random_bits, 1)])
def test_what_would_not_shrink_stays_as_it_is(device, make, share):
    weight, (kernels, _) = make(512, 1024), both(device)
    kernels.matrix(weight)
    assert kernels.weight_bytes / weight.nbytes == pytest.approx(share, abs=0.002)


def test_other_cards_share_no_blocks_between_packed_and_plain_weights(device, monkeypatch):
    monkeypatch.setattr(device, "kind", "sm80")
    assert len({kernels.numerics_id for kernels in both(device)}) == 2
