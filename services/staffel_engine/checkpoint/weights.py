"""Reads one rank's slices of a checkpoint's modules, and reports the bytes read."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from staffel_engine.checkpoint.checkpoint import FLOATS, Checkpoint
from staffel_kernels.interface.shapes import INT4_GROUP
from staffel_kernels.interface.weights import Int4Weight

# One dimension of a tensor: its size, perhaps with the part of it that is wanted.
Extent = int | tuple[int, range]


@dataclass(frozen=True)
class Weights:
    """The tensors whose names start with a prefix. `weights / "mlp"` goes one level down."""

    checkpoint: Checkpoint
    device: torch.device
    on_read: Callable[[int], None]  # called with the size of each slice that is read
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def tensor(self, name: str, *extents: Extent, dtypes: tuple[str, ...] = FLOATS) -> Tensor:
        """Read a slice of a tensor onto the CPU, in the type that it is stored in."""
        sizes, spans = zip(*map(_size_and_span, extents), strict=True)
        self.checkpoint.check(self.prefix + name, sizes, dtypes)
        tensor = self.checkpoint.read(self.prefix + name, spans)
        self.on_read(tensor.nbytes)
        return tensor

    def vector(self, name: str, size: Extent) -> Tensor:
        """Read a norm's weight or a bias as the kernels take it: float32, on the device."""
        return self.tensor(name, size).to(self.device, torch.float32)

    def linear(self, module: str, outputs: Extent, inputs: Extent) -> Tensor:
        return self.tensor(f"{module}.weight", outputs, inputs)

    def int4_linear(self, module: str, outputs: Extent, inputs: Extent) -> Int4Weight:
        """Read a slice of an INT4 weight in compressed-tensors' pack-quantized format.

        The slice of the inputs must consist of whole quantisation groups.
        """
        size, span = _size_and_span(inputs)

        def read(name: str, per: int, dtypes: tuple[str, ...]) -> Tensor:
            columns = size // per, range(span.start // per, span.stop // per)
            return self.tensor(f"{module}.{name}", outputs, columns, dtypes=dtypes)

        # Only checked, not read: the other two tensors' shapes say the same.
        self.checkpoint.check(f"{self.prefix}{module}.weight_shape", [2], ("I32", "I64"))
        return Int4Weight(
            read("weight_packed", 8, ("I32",)), read("weight_scale", INT4_GROUP, FLOATS)
        )


def _size_and_span(extent: Extent) -> tuple[int, range]:
    return (extent, range(extent)) if isinstance(extent, int) else extent
