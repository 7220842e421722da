"""Matrices of one shape in one buffer: plain, packed or quantised. `weight_tiles` reads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from staffel_kernels.cuda.four_bits import reorder
from staffel_kernels.cuda.fp8 import Inputs, rounded_inputs
from staffel_kernels.cuda.launcher import Launcher, blocks
from staffel_kernels.cuda.packing import SEGMENT, Packed, pack
from staffel_kernels.interface.quantised import QuantisedWeight, Weight, alike
from staffel_kernels.interface.shapes import INPUT_RUN

_PACKED_AT_ONCE = 16 << 20  # weights, since packing needs room for several copies
_FP8_TILE_INPUTS = 128


@dataclass(frozen=True)
class Form:
    """The shape of grouped weights, and how they are held. Kernels take it as a constant."""

    count: int
    outputs: int
    inputs: int
    format: str = "plain"
    group_size: int = 0
    has_zero_points: bool = False
    has_group_ids: bool = False
    takes_fp8: bool = False  # whether its inputs are rounded to FP8 too

    @property
    def rows(self) -> int:
        return self.count * self.outputs

    @property
    def tile_inputs(self) -> int | None:
        """How many inputs a tile must have, if there is no choice."""
        if self.takes_fp8:  # they must all be of one group
            run = self.group_size if self.group_size < self.inputs else _FP8_TILE_INPUTS
            return math.gcd(run, _FP8_TILE_INPUTS)
        return None


class GroupedWeights:
    """The weights of one matrix, or of all heads or experts of a grouped matmul.

    Quantised ones have `scales` of shape [group, row of any matrix]. Any zero points follow their
    group's scales there. For packed weights it holds the bases.
    """

    values: Tensor
    scales: Tensor | None = None
    spilled: Tensor | None = None
    group_ids: Tensor | None = None  # [matrix, input]

    def __init__(self, launch: Launcher, matrices: Sequence[Weight]) -> None:
        if len({tuple(matrix.shape) for matrix in matrices}) > 1:
            raise ValueError("experts must have one shape")
        self._launch, matrices = launch, alike(matrices, shares_inputs=False)
        self.form = Form(len(matrices), *matrices[0].shape)
        tensors = [each for each in matrices if isinstance(each, Tensor)]
        if not tensors:
            self._upload([each for each in matrices if isinstance(each, QuantisedWeight)])
        elif packed := self._packed(launch, tensors):
            self.values, self.scales, self.spilled = packed.words, packed.bases, packed.spilled
            self.form = replace(self.form, format="packed")
        else:
            self.values = _stacked(launch, tensors, launch.dtype)
        launch.weight_bytes += sum(each.nbytes for each in self.pointers if each is not None)

    @property
    def pointers(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.values, self.scales, self.spilled, self.group_ids

    def inputs_of(self, x: Tensor, count: int) -> Inputs:
        """Round the first `count` rows to FP8 if the matmul runs on FP8 tensor cores."""
        if not self.form.takes_fp8:
            return Inputs(x)
        return rounded_inputs(self._launch, x, count, self.form.group_size)

    def _upload(self, matrices: list[QuantisedWeight]) -> None:
        launch, first = self._launch, matrices[0]
        for matrix in matrices:
            matrix.check()
        word = torch.uint8 if first.format == "fp8" else torch.int32
        self.values = _stacked(launch, [m.codes.contiguous().view(word) for m in matrices], word)
        if first.format != "fp8":
            reorder(self.values)
        scales = torch.cat([matrix.scales for matrix in matrices]).T
        if zero_points := [m.zero_points for m in matrices if m.zero_points is not None]:
            scales = torch.stack([scales, torch.cat(zero_points).T.to(scales.dtype)], dim=1)
        if ids := [matrix.group_ids for matrix in matrices if matrix.group_ids is not None]:
            self.group_ids = _stacked(launch, ids, torch.int32)
        if takes_fp8 := first.allows_fp8_inputs and first.format == "fp8" and launch.device.has_fp8:
            self.values, scales = self.values.view(torch.float8_e4m3fn), scales.float()
        self.scales = launch.upload(scales)
        self.form = replace(
            self.form,
            format=first.format,
            group_size=first.group_size,
            has_zero_points=bool(zero_points),
            has_group_ids=bool(ids),
            takes_fp8=takes_fp8,
        )

    def _packed(self, launch: Launcher, tensors: list[Tensor]) -> Packed | None:
        """Pack the matrices, or return None if they would not shrink.

        It goes piece by piece, so the device never holds them all unpacked.
        """
        if not launch.packs_weights or launch.dtype != torch.bfloat16:
            return None
        inputs = self.form.inputs
        words = launch.empty(self.form.rows, 3, 4 * blocks(inputs, INPUT_RUN), dtype=torch.int32)
        bases = launch.empty(blocks(inputs, SEGMENT), len(words), dtype=torch.int32)
        # It starts with a spare row, because an empty tensor has no address.
        spills, row, place = [words.new_zeros(1, SEGMENT // 8)], 0, 1
        spare_bytes = 2 * len(words) * inputs - words.nbytes - bases.nbytes
        for tensor in tensors:
            for rows in tensor.split(max(1, _PACKED_AT_ONCE // inputs)):
                piece = pack(launch.upload(rows, torch.bfloat16), place)
                if (place := place + len(piece.spilled)) * spills[0].nbytes >= spare_bytes:
                    return None
                words[row : row + len(rows)] = piece.words
                bases[:, row : row + len(rows)] = piece.bases
                spills.append(piece.spilled)
                row += len(rows)
        return Packed(words, bases, torch.cat(spills))


def _stacked(launch: Launcher, tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    target = launch.empty(len(tensors), *tensors[0].shape, dtype=dtype)
    for part, tensor in zip(target, tensors, strict=True):
        launch.device.upload(part, tensor)
    return target
