"""Matrices of one shape in one buffer: plain, packed or INT4. Kernels read them in tiles."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from staffel_kernels.cuda.launcher import Launcher, blocks, jit
from staffel_kernels.cuda.packing import SEGMENT, Packed, pack, unpack
from staffel_kernels.interface.shapes import INT4_GROUP
from staffel_kernels.interface.weights import Int4Weight

TILE_INPUTS = SEGMENT
_GROUP = tl.constexpr(INT4_GROUP)
_PACKED_AT_ONCE = 16 << 20  # weights, since packing needs room for several copies


class GroupedWeights:
    """The weights of one matrix, or of all heads or experts of a grouped matmul.

    `scales` holds INT4's scales, or the bases of packed weights. Only the latter have `spilled`.
    """

    values: Tensor
    scales: Tensor | None = None
    spilled: Tensor | None = None

    def __init__(self, launch: Launcher, matrices: Sequence[Tensor | Int4Weight]) -> None:
        int4 = [each for each in matrices if isinstance(each, Int4Weight)]
        tensors = [each.words for each in int4] or [e for e in matrices if isinstance(e, Tensor)]
        if len(tensors) < len(matrices) or len({tensor.shape for tensor in tensors}) > 1:
            raise ValueError("experts must have one shape, and all or none be INT4")
        self.count, (self.outputs, width) = len(tensors), tensors[0].shape
        self.inputs = width * 8 if int4 else width
        if int4:
            self.values = _stacked(launch, tensors, torch.int32)
            self.scales = _stacked(launch, [each.scales for each in int4], int4[0].scales.dtype)
        elif packed := self._packed(launch, tensors):
            self.values, self.scales, self.spilled = packed.words, packed.bases, packed.spilled
        else:
            self.values = _stacked(launch, tensors, launch.dtype)
        launch.weight_bytes += sum(each.nbytes for each in self.arguments if each is not None)

    @property
    def arguments(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The first three arguments of `weight_tile`."""
        return self.values, self.scales, self.spilled

    @property
    def form(self) -> tuple[object, ...]:
        """What decides which tiles are quickest: the shape, and how the weights are held."""
        return self.count, self.outputs, self.inputs, self.values.dtype, self.spilled is not None

    def _packed(self, launch: Launcher, tensors: list[Tensor]) -> Packed | None:
        """Pack the matrices, or return None if they would not shrink.

        It goes piece by piece, so the device never holds them all unpacked.
        """
        if not launch.packs_weights or launch.dtype != torch.bfloat16:
            return None
        shape = self.count * self.outputs, blocks(self.inputs, SEGMENT)
        words = launch.empty(*shape, SEGMENT * 3 // 8, dtype=torch.int32)
        bases = launch.empty(*shape, dtype=torch.uint8)
        # It starts with a spare row, because an empty tensor has no address.
        spills, row, place = [words.new_zeros(1, SEGMENT // 4)], 0, 1
        spare_bytes = 2 * shape[0] * self.inputs - words.nbytes - bases.nbytes
        for tensor in tensors:
            for rows in tensor.split(max(1, _PACKED_AT_ONCE // self.inputs)):
                piece = pack(launch.upload(rows, torch.bfloat16), place)
                if (place := place + len(piece.spilled)) * SEGMENT >= spare_bytes:
                    return None
                words[row : row + len(rows)] = piece.words
                bases[row : row + len(rows)] = piece.bases
                spills.append(piece.spilled)
                row += len(rows)
        return Packed(words, bases, torch.cat(spills))


def _stacked(launch: Launcher, tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    target = launch.empty(len(tensors), *tensors[0].shape, dtype=dtype)
    for part, tensor in zip(target, tensors, strict=True):
        launch.device.upload(part, tensor)
    return target


@jit
def load_tile(starts: tl.tensor, is_live: tl.tensor, columns: tl.tensor, width: int) -> tl.tensor:
    """Load some columns of the rows that `starts` point to, with zeros outside them."""
    inside = is_live[:, None] & (columns < width)[None, :]
    return tl.load(starts[:, None] + columns[None, :], inside, 0)


@jit
def weight_tile(
    values: tl.tensor,
    scales: tl.tensor,
    spilled: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    start: int,
    INPUTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,  # TILE_INPUTS
) -> tl.tensor:
    """Load and decode an [N, K] tile of weights from input `start` on, with zeros outside them."""
    if scales is None:
        tile = load_tile(values + rows * INPUTS, is_row, start + tl.arange(0, K), INPUTS)
    elif spilled is not None:
        segments = rows * ((INPUTS + K - 1) // K) + start // K
        tile = unpack(values, scales, spilled, segments, is_row, N, K)
        if INPUTS % K:
            tile = tl.where((start + tl.arange(0, K) < INPUTS)[None, :], tile.to(tl.float32), 0.0)
    else:
        columns = start // 8 + tl.arange(0, K // 8)
        words = load_tile(values + rows * (INPUTS // 8), is_row, columns, INPUTS // 8)
        nibbles = (words[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]) & 15
        groups = start // _GROUP + tl.arange(0, K // _GROUP)
        sizes = load_tile(scales + rows * (INPUTS // _GROUP), is_row, groups, INPUTS // _GROUP)
        steps = tl.reshape(nibbles - 8, (N, K // _GROUP, _GROUP)).to(tl.float32)
        tile = tl.reshape(steps * sizes.to(tl.float32)[:, :, None], (N, K))
    return tile
