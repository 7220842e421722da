"""Checks what goes to C, and lays it out as the structs in native/."""

import struct
from array import array
from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from staffel_kernels.interface.batch import Batch, Rows
from staffel_kernels.interface.shapes import Activation

# A tensor or array stands for its address, None for NULL, and a tuple for a nested struct.
Field: TypeAlias = (
    "int | float | Tensor | array[int] | array[float] | Structs | tuple[Field, ...] | None"
)

NO_ROWS: Field = (None, None, 0, 0)
NO_SELECTION: Field = (None, 0, 0)
FUNCTION_NUMBERS = {"silu": 0, "gelu": 1, "sigmoid": 2, "clamped": 3}  # of vector/activations.h


class Structs:
    """Stands for the address of an array of structs, and keeps alive all that they point to."""

    def __init__(self, structs: Iterable[Field]) -> None:
        self._structs = tuple(structs)
        self.packed = array("Q", pack(self._structs))


def pack(field: Field) -> bytes:
    """Serialise a field, eight bytes a value. The caller keeps it alive while C may use them."""
    if isinstance(field, int):
        return struct.pack("Q", field % 2**64)
    if isinstance(field, float):
        return struct.pack("d", field)
    if isinstance(field, tuple):
        return b"".join(map(pack, field))
    if isinstance(field, Structs):
        return pack(field.packed)
    if isinstance(field, array):
        return pack(field.buffer_info()[0])
    return pack(0 if field is None else field.data_ptr())


def checked(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> Tensor:
    """Return `tensor` if it is as described; None in `shape` allows any size."""
    fits = tensor.dim() == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    if not (fits and tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be a contiguous CPU tensor of {dtype} and shape [{sizes}], not "
            f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    return tensor


def checked_index(name: str, index: int, count: int) -> int:
    if not 0 <= index < count:
        raise ValueError(f"{name} {index} is out of range")
    return index


def rows_field(name: str, rows: Rows, width: int) -> Field:
    values = checked(name, rows.values, torch.float32, None, width)
    return (values, checked(f"{name}.count", rows.count, torch.int32), len(values), width)


def indices_field(name: str, indices: Tensor) -> Field:
    return (checked(name, indices, torch.int32, None), len(indices))


def activation_field(activation: Activation) -> Field:
    return FUNCTION_NUMBERS[activation.function], float(activation.alpha), float(activation.limit)


def selection_field(selected: Tensor, top_k: int | None = None) -> Field:
    if checked("selected", selected, torch.int32, None, top_k).numel() == 0:
        raise ValueError("selected must have room for a token")
    return (selected, *selected.shape)


def sequences_field(batch: Batch) -> Field:
    return (
        checked("sequence_count", batch.sequence_count, torch.int32),
        indices_field("sequence_starts", batch.sequence_starts),
        indices_field("positions", batch.positions),
        checked("page_table", batch.page_table, torch.int32, None, None),
        *batch.page_table.shape,
    )


def rope_field(cos_sin_cache: Tensor | None, head_size: int, batch: Batch) -> Field:
    positions = indices_field("positions", batch.positions)
    if cos_sin_cache is None:
        return None, 0, 0, positions
    position_count, size = checked("cos_sin_cache", cos_sin_cache, torch.float32, None, None).shape
    if size % 2 or size > head_size or position_count == 0:
        raise ValueError(
            f"cos_sin_cache must have positions and an even size of at most {head_size}, not "
            f"shape {list(cos_sin_cache.shape)}"
        )
    return cos_sin_cache, position_count, size, positions
