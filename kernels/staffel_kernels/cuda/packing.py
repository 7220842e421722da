"""bf16 weights in 12 bits, without loss, in a form that needs no branch to read.

A row has three planes of words, in the order of `runs`: two with the weights' low bytes, and one
with a nibble for each. That is its sign, and how far the rest of its high byte is above a base,
which a segment of 128 weights shares. In a segment with an outlier the base is 0, and the four bits
that the nibbles then lack are in a list beside the matrix. Its place there is given as ~base.
"""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from staffel_kernels.cuda.launcher import blocks, jit
from staffel_kernels.cuda.runs import by_thread, halves, in_order, nibble_at
from staffel_kernels.interface.quantised import bytes_of
from staffel_kernels.interface.shapes import INPUT_RUN

SEGMENT = 128
_RUNS = tl.constexpr(SEGMENT // INPUT_RUN)


@dataclass(frozen=True)
class Packed:
    """All int32."""

    words: Tensor  # [row, 3, input / 8], for whole runs
    bases: Tensor  # [segment, row]
    spilled: Tensor  # [spilled segment, 16]


def pack(weight: Tensor, first_place: int = 0) -> Packed:
    """Pack a bf16 matrix. Its spilled segments will start at `first_place` in a longer list."""
    row_count, width = weight.shape
    # The last column is repeated, since a zero would be an outlier.
    filling = weight[:, -1:].expand(row_count, blocks(width, SEGMENT) * SEGMENT - width)
    low, high = torch.cat([weight, filling], 1).view(torch.uint8).view(-1, SEGMENT, 2).unbind(2)
    sizes = high & 127
    bases = sizes.amax(1).clamp(min=7) - 7
    odd = _indices(sizes.amin(1) < bases)
    offsets = sizes - bases.index_fill_(0, odd, 0)[:, None]
    lows, nibbles = by_thread(low).split(2, -1), by_thread(high >> 7 << 3 | offsets & 7)
    planes = torch.stack([each.reshape(row_count, -1) for each in (*lows, bytes_of(nibbles))], 1)
    words = planes.view(torch.int32)[..., : 4 * blocks(width, INPUT_RUN)]
    bases = bases.int()
    bases[odd] = ~(first_place + torch.arange(len(odd), dtype=torch.int32, device=weight.device))
    spilled = bytes_of(by_thread(offsets[odd] >> 3)).flatten(1).contiguous().view(torch.int32)
    return Packed(words, bases.view(row_count, -1).T, spilled)


def _indices(flags: Tensor) -> Tensor:
    return flags.nonzero()[:, 0]


@jit
def _pair(
    lows: tl.tensor, nibbles: tl.tensor, extras: tl.tensor, bases: tl.tensor, PAIR: tl.constexpr
) -> tl.tensor:
    bits = lows >> PAIR % 2 * 8 & 0xFF00FF
    bits |= nibble_at(nibbles, PAIR, 8) & 0x7000700
    bits |= nibble_at(extras, PAIR, 11) & 0x78007800
    bits |= nibble_at(nibbles, PAIR, 12) & 0x80008000
    return halves(bits + bases, tl.bfloat16)


@jit
def unpack(
    words: tl.tensor,
    bases: tl.tensor,
    spilled: tl.tensor,
    rows: tl.tensor,
    runs: tl.tensor,
    inside: tl.tensor,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> tl.tensor:
    """Decode some runs of some rows, with zeros where [row, run] is not `inside`."""
    threads, runs, rows = tl.arange(0, 4)[None, None, :], runs[None, :], rows[:, None]
    base = tl.load(bases + (runs // _RUNS).to(tl.int64) * ROWS + rows, inside, 0)
    places = spilled + ((~base).to(tl.int64) * _RUNS + runs % _RUNS) * 4
    extras = tl.load(places[:, :, None] + threads, (base < 0)[:, :, None], 0).to(tl.uint32)
    base = (tl.maximum(base, 0) * 0x1000100).to(tl.uint32)[:, :, None]
    own, inside = (words + (rows * (3 * RUNS) + runs) * 4)[:, :, None] + threads, inside[:, :, None]
    early = tl.load(own, inside, 0).to(tl.uint32)
    late = tl.load(own + 4 * RUNS, inside, 0).to(tl.uint32)
    nibbles = tl.load(own + 8 * RUNS, inside, 0).to(tl.uint32)
    return in_order(
        _pair(early, nibbles, extras, base, 0),
        _pair(early, nibbles, extras, base, 1),
        _pair(late, nibbles, extras, base, 2),
        _pair(late, nibbles, extras, base, 3),
    )
