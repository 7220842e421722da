"""What every kernel's wrapper needs: the device, scratch buffers and the size of its grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from staffel_kernels.cuda.device import Device
from staffel_kernels.cuda.tuning import Tuner
from staffel_kernels.interface.batch import Rows

FEW_TOKENS = 16  # the most that a decode has in a step, with its drafts

jit: Callable[..., Any] = triton.jit


def jit_for_any(*arguments: str) -> Callable[[Callable[..., None]], Any]:
    """Like `jit`, but without compiling again when one of these is 1 or a multiple of 16."""
    return partial(jit, do_not_specialize=list(arguments))


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int, least: int = 1) -> int:
    """Round a size up to a power of two, as Triton's blocks are. Tensor cores need 16 at least."""
    return max(least, 1 << (size - 1).bit_length())


@dataclass(frozen=True, slots=True)
class PrefillChunk:
    """Tokens of a prompt in a step. Unlike a decode's, their positions are known on the host."""

    sequence: int  # its row of the batch's page table
    first_row: int  # of its tokens
    start: int  # the position of its first token
    count: int


class Launcher:
    """Launches kernels on grids that are sized from upper bounds on the row counts.

    The counts live on the device, so that one CUDA graph serves many batch sizes, and each kernel
    reads them itself. cuBLAS cannot, so it also computes the padding rows, which nothing reads.
    """

    def __init__(
        self,
        device: Device,
        dtype: torch.dtype,
        deterministic: bool,
        packs_weights: bool,
        tuner: Tuner,
        is_sharded: bool,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.deterministic = deterministic
        self.packs_weights = packs_weights
        self.tuner = tuner
        self.is_sharded = is_sharded
        self.weight_bytes = 0
        self.bounds: dict[Tensor, int] = {}  # by the count's tensor
        # Every chunk of more than FEW_TOKENS, in a step that is launched eagerly. Else empty.
        self.prefills: Sequence[PrefillChunk] = ()
        self._scratch: dict[object, Tensor] = {}

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        if all(grid):
            self.device.launch(kernel, grid, *arguments, **named)

    def bound(self, rows: Rows) -> int:
        return self.bounds.get(rows.count, len(rows.values))

    def scratch(
        self, use: str, *shape: int, dtype: torch.dtype | None = None, is_zeroed: bool = False
    ) -> Tensor:
        """Return a shared buffer. It is never freed, since CUDA graphs hold its address."""
        key = use, shape, dtype
        if key not in self._scratch:
            self._scratch[key] = self.empty(*shape, dtype=dtype)
            if is_zeroed:
                self._scratch[key].zero_()
        return self._scratch[key]

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device.place)

    def upload(self, source: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        target = self.empty(*source.shape, dtype=dtype or source.dtype)
        self.device.upload(target, source)
        return target
