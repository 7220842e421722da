"""FP8 (E4M3): its conversions, and rounding a matmul's inputs to it for the tensor cores.

Kernels hold it as uint8, because Ampere has no such type.
"""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from staffel_kernels.cuda.launcher import Launcher, blocks, jit, jit_for_any, padded
from staffel_kernels.interface.shapes import FP8_MAX

_MAX = tl.constexpr(FP8_MAX)
_ROUNDED_AT_ONCE = 4096
ROW_MULTIPLE = 4  # that cuBLAS needs for inputs with several scales a row


@jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """Widen to fp16."""
    if cuda_capability_geq(8, 9):
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # move the bits there, and then correct the exponent's bias
        bits = codes.to(tl.uint16)
        numbers = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    return numbers


@jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """Clamp float32, and round it to nearest, ties to even."""
    size = tl.where(tl.abs(x) < _MAX, tl.abs(x), _MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # The last bit of 2^14 is worth as much as that of a subnormal FP8 number.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (sign | tl.where(size < 0.015625, subnormal, normal)).to(tl.uint8)


@jit
def widened(stored: tl.tensor) -> tl.tensor:
    """Numbers from a cache, without its scale."""
    if stored.dtype == tl.uint8:
        stored = from_fp8(stored)
    return stored


@jit
def store_numbers(targets: tl.tensor, numbers: tl.tensor, inside: tl.tensor, scale: float) -> None:
    """Store numbers. Only an FP8 target has a scale."""
    if targets.dtype.element_ty == tl.uint8:
        numbers = to_fp8(numbers.to(tl.float32) / scale)
    tl.store(targets, numbers, inside)


@jit_for_any("height")
def _round_rows(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    height: int,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,  # that a program takes
    BLOCK: tl.constexpr,
) -> None:
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    members = tl.arange(0, BLOCK)[None, :]
    columns = groups[:, None] * GROUP + members
    inside = (members < GROUP) & (columns < WIDTH)
    numbers = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(numbers), 1), 1e-12) / _MAX
    tl.store(scales + groups * height + row, scale, groups * GROUP < WIDTH)
    tl.store(codes + row * WIDTH + columns, to_fp8(numbers / scale[:, None]), inside)


@dataclass(frozen=True)
class Inputs:
    """A matmul's inputs. If they are FP8, `scales` is float32 [groups, rows]."""

    values: Tensor
    scales: Tensor | None = None

    @property
    def arguments(self) -> tuple[Tensor, Tensor | None, int]:
        return self.values, self.scales, 0 if self.scales is None else self.scales.shape[1]


def rounded_inputs(launch: Launcher, x: Tensor, count: int, group_size: int) -> Inputs:
    """Round the first `count` rows to FP8, each with a scale for every group."""
    capacity, width = x.shape
    room, height = (blocks(n, ROW_MULTIPLE) * ROW_MULTIPLE for n in (capacity, count))
    group_count, block = blocks(width, group_size), padded(group_size)
    codes = launch.scratch("fp8 inputs", room, width, dtype=torch.uint8)
    scales = launch.scratch("fp8 scales", group_count * room, dtype=torch.float32)
    at_once = max(1, min(_ROUNDED_AT_ONCE // block, padded(group_count)))
    launch(
        _round_rows,
        (count, blocks(group_count, at_once)),
        *(codes, scales, x, height, width, group_size, at_once, block),
        num_warps=4 if block <= _ROUNDED_AT_ONCE else 16,
    )
    return Inputs(
        codes.view(torch.float8_e4m3fn), scales[: group_count * height].view(group_count, height)
    )
