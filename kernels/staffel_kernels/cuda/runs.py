"""The order of a run of 32 weights in which Hopper's threads decode those that they multiply.

Thread t of four multiplies the pairs of inputs that start at 2t, 2t + 8, 2t + 16 and 2t + 24. Its
word has these pairs' first members in the low half, and their second ones in the high half. So
shifts and masks leave two 16-bit floats in one register.
"""

import torch
import triton.language as tl
from torch import Tensor

from staffel_kernels.cuda.launcher import jit


def by_thread(values: Tensor) -> Tensor:
    """View the last axis, of whole runs, as [run, thread, half, pair]."""
    return torch.unflatten(values, -1, (-1, 4, 4, 2)).movedim(-3, -1)


@jit
def nibble_at(words: tl.tensor, PAIR: tl.constexpr, PLACE: tl.constexpr) -> tl.tensor:
    """Shift words of nibbles, so that this pair's start at bit PLACE of each half."""
    return words << PLACE - 4 * PAIR if PLACE >= 4 * PAIR else words >> 4 * PAIR - PLACE


@jit
def halves(bits: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Split each word into two floats, along a new last axis."""
    return tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@jit
def in_order(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Join the four pairs, each [row, run, thread, half], into [row, input]."""
    pairs = tl.join(tl.join(first, third), tl.join(second, fourth))
    return tl.reshape(tl.permute(pairs, (0, 1, 4, 5, 2, 3)), (first.shape[0], first.shape[1] * 32))
