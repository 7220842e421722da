"""Dense FP8 matmuls through torch, which has them for a scale on each row or each 128 inputs."""

import logging
from functools import cache
from typing import Self

import torch
from torch import Tensor

from staffel_kernels.cuda.device import Device
from staffel_kernels.cuda.fp8 import ROW_MULTIPLE
from staffel_kernels.cuda.grouped_weights import GroupedWeights
from staffel_kernels.cuda.launcher import Launcher, blocks
from staffel_kernels.interface.batch import Rows

log = logging.getLogger(__name__)

_GROUP, _ALIGNMENT = 128, 16
_CHECKED_ROWS, _TOLERANCE = 144, 0.02


class ScaledMm:
    def __init__(self, launch: Launcher, weights: GroupedWeights, bias: Tensor | None) -> None:
        self._launch, self._weights, self._bias = launch, weights, bias

    @classmethod
    def of(cls, launch: Launcher, weights: GroupedWeights, bias: Tensor | None) -> Self | None:
        """Return None unless torch can multiply with these weights."""
        if launch.deterministic or not weights.form.takes_fp8:
            return None
        outputs, inputs = weights.form.outputs, weights.form.inputs
        group_count = blocks(inputs, weights.form.group_size)
        if outputs % _ALIGNMENT or (group_count > 1 and inputs != group_count * _GROUP):
            return None
        shape = outputs, inputs, group_count
        is_right = _is_right(launch.device, launch.dtype, shape, bias is not None)
        return cls(launch, weights, bias) if is_right else None

    def takes(self, out: Rows) -> bool:
        """It writes some rows of padding, for which `out` needs room."""
        rows = blocks(self._launch.bound(out), ROW_MULTIPLE) * ROW_MULTIPLE
        return out.values.dtype == self._launch.dtype and 0 < rows <= len(out.values)

    def matmul(self, out: Rows, x: Rows) -> None:
        weights = self._weights
        inputs = weights.inputs_of(x.values, self._launch.bound(x))
        assert inputs.scales is not None
        assert weights.scales is not None
        rows = inputs.scales.shape[1]
        self._launch.device.scaled_linear(
            out.values[:rows],
            (inputs.values[:rows], inputs.scales),
            (weights.values[0], weights.scales),
            self._bias,
        )


@cache
def _is_right(
    device: Device, dtype: torch.dtype, shape: tuple[int, int, int], has_bias: bool
) -> bool:
    """Try a shape against plain torch. What is offered depends on the card and on cuBLAS."""
    outputs, inputs, group_count = shape

    def operand(rows: int) -> tuple[Tensor, Tensor]:
        """A few rows repeat, since the KV pool has left little memory."""
        few = torch.randn(_CHECKED_ROWS, inputs, device=device.place).to(torch.float8_e4m3fn)
        copies = few.view(torch.uint8).repeat(blocks(rows, _CHECKED_ROWS), 1)
        numbers = copies[:rows].view(few.dtype)
        return numbers, torch.rand(group_count, rows, device=device.place)

    def values(numbers: Tensor, scales: Tensor) -> Tensor:
        return numbers.float() * scales.T.repeat_interleave(inputs // group_count, dim=1)

    x, (numbers, scales) = operand(ROW_MULTIPLE), operand(outputs)
    out = torch.zeros(ROW_MULTIPLE, outputs, dtype=dtype, device=device.place)
    bias = torch.randn_like(out[0]) if has_bias else None
    last = slice(-_CHECKED_ROWS, None)
    expected = values(*x) @ values(numbers[last], scales[:, last]).T
    try:
        device.scaled_linear(out, x, (numbers, scales), bias)
        errors = out[:, last] - expected - (0 if bias is None else bias[last])
        error = device.fetch(errors.abs().max() / expected.abs().max())
        fault = "" if error < _TOLERANCE else "its results are wrong"
    except (RuntimeError, ValueError) as refusal:
        fault = str(refusal).partition("\n")[0]
    if fault:
        log.warning("Triton's FP8 matmul is used for %d by %d, not torch's: %s", *shape[:2], fault)
    return not fault
