"""Weights of four bits, in the order of `runs`.

A code is read as the last bits of a 16-bit float, which one multiplication then scales up.
"""

import torch
import triton.language as tl
from torch import Tensor

from staffel_kernels.cuda.launcher import jit
from staffel_kernels.cuda.runs import by_thread, halves, in_order, nibble_at
from staffel_kernels.interface.quantised import bytes_of, nibbles_of

_REORDERED_AT_ONCE = 16 << 20  # bytes


def reorder(words: Tensor) -> None:
    """Reorder, in place, words of codes that are in the order of their inputs."""
    for codes in words.view(-1).view(torch.uint8).split(_REORDERED_AT_ONCE):
        codes.copy_(bytes_of(by_thread(nibbles_of(codes)).flatten()))


@jit
def _pair(
    words: tl.tensor, PAIR: tl.constexpr, IS_FLOAT: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    is_fp16: tl.constexpr = tl.float16 == HALF
    if IS_FLOAT:
        place: tl.constexpr = 9 if is_fp16 else 6  # of the mantissa's first bit
        bits = nibble_at(words, PAIR, 12) & 0x80008000
        bits |= nibble_at(words, PAIR, place) & 0x70007 << place
        factor = tl.full((), 2.0 ** (14 if is_fp16 else 126), tl.float32)
    else:
        bits = nibble_at(words, PAIR, PAIR % 2 * 4) & 0xF000F << PAIR % 2 * 4
        factor = tl.full((), 2.0 ** ((15 if is_fp16 else 127) - PAIR % 2 * 4), tl.float32)
    return halves(bits, HALF) * factor.to(HALF)


@jit
def decode(
    words: tl.tensor, IS_FLOAT: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, float]:
    """Decode [row, input / 8] words exactly. Returns the numbers, and their unit.

    The unit is a power of two. For integers, no 16-bit factor is large enough to make it 1.
    """
    half: tl.constexpr = tl.float16 if tl.float16 == DTYPE else tl.bfloat16
    runs = tl.reshape(words.to(tl.uint32, bitcast=True), (words.shape[0], words.shape[1] // 4, 4))
    numbers = in_order(
        _pair(runs, 0, IS_FLOAT, half),
        _pair(runs, 1, IS_FLOAT, half),
        _pair(runs, 2, IS_FLOAT, half),
        _pair(runs, 3, IS_FLOAT, half),
    )
    return numbers.to(DTYPE), 1.0 if IS_FLOAT else 512.0 if tl.float16 == DTYPE else 64.0
