"""Weights, laid out in the panels that native/kernels/panels.h describes."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from staffel_kernels.cpu.arguments import Field, Structs, activation_field, checked, rows_field
from staffel_kernels.cpu.launcher import Launcher
from staffel_kernels.cpu.library import load_library
from staffel_kernels.cpu.memory import WeightMemory
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.quantised import QuantisedWeight, Weight, alike
from staffel_kernels.interface.shapes import SILU, Activation

_PANEL_COLUMNS = 32
_REVISION = 1  # of the layouts, since workers of two releases may share their weights
_FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_PAIRS_FORMAT, _PACKED_FORMAT, _INT16_FORMAT, _PACKED_INT16_FORMAT = 3, 4, 5, 6
_QUANTISED_FORMATS = {"fp8": 7, "int4": 8, "fp4": 9}
_NO_GROUPS: Field = (None, 0, 0, 0, 0, None)

_GROUP_PAIRS, _PADDING_PAIRS = 64, 16  # of native/int16.h

# What a matmul rounds its operands to before it multiplies them. Only bf16 weights have a choice.
Products = Literal["float32", "int16", "bf16"]


@dataclass(frozen=True)
class Panels:
    field: Field
    output_count: int
    input_count: int
    products: Products = "float32"
    is_quantised: bool = False

    @property
    def rounded_width(self) -> int:
        """How many floats a row of inputs takes once it is rounded to pairs."""
        if self.products == "int16":
            return -(-self.input_count // (2 * _GROUP_PAIRS)) * (_GROUP_PAIRS + 1)
        return _pair_count(self.input_count, "bf16") if self.products == "bf16" else 0


class Packer:
    """Lays weights out in panels, and launches matmuls on them."""

    def __init__(
        self, launcher: Launcher, products: Products, is_packed: bool, memory: WeightMemory
    ) -> None:
        self.launcher = launcher
        self.products = products
        self.weight_bytes = 0
        self._is_packed = is_packed
        self._memory = memory
        self._scratch: dict[tuple[str, int, int], Tensor] = {}

    def scratch(self, use: str, row_count: int, width: int) -> Tensor:
        """Return a shared buffer, which keeps nothing from one kernel call to the next."""
        if (key := (use, row_count, width)) not in self._scratch:
            self._scratch[key] = torch.empty(row_count, width, dtype=torch.float32)
        return self._scratch[key]

    def pack(self, *given: Weight, products: Products = "float32") -> Panels:
        """Lay out one weight, or a gate and an up projection side by side."""
        weights = alike(given)
        if quantised := [weight for weight in weights if isinstance(weight, QuantisedWeight)]:
            return self._pack_quantised(quantised)
        return self._pack_floats([w for w in weights if isinstance(w, Tensor)], products)

    def matmul(
        self,
        kernel: str,
        out: Rows,
        x: Rows,
        heads: Sequence[Panels],
        bias: Field = None,
        activation: Activation = SILU,
    ) -> None:
        panels = heads[0]
        x_field = rows_field("x", x, len(heads) * panels.input_count)
        out_field = rows_field("out", out, len(heads) * panels.output_count)
        if panels.products != "float32":
            buffer = self.scratch("pairs", len(x.values), panels.rounded_width)
            pairs = rows_field("pairs", Rows(buffer, x.count), panels.rounded_width)
            is_int16 = panels.products == "int16"
            self.launcher.launch("round_to_pairs", out=pairs, x=x_field, is_int16=is_int16)
            x_field = pairs
        weights = Structs(head.field for head in heads)
        self.launcher.launch(
            kernel,
            out=out_field,
            x=x_field,
            weights=weights,
            head_count=len(heads),
            bias=bias,
            activation=activation_field(activation),
        )

    def _pack_floats(self, weights: Sequence[Tensor], products: Products) -> Panels:
        (output_count, input_count), dtype = _shape_and_type(weights)
        if dtype != torch.bfloat16:
            products = "float32"
        if products == "int16":
            values = self._place(_pack_int16 if self._is_packed else _lay_out_int16, weights, dtype)
            number = _PACKED_INT16_FORMAT if self._is_packed else _INT16_FORMAT
        elif products == "bf16":
            padded = (functional.pad(weight, (0, input_count % 2)) for weight in weights)
            pairs = [weight.contiguous().view(torch.int32) for weight in padded]
            values, number = self._place(_lay_out, pairs, torch.int32), _PAIRS_FORMAT
        else:
            may_pack = self._is_packed and dtype == torch.bfloat16
            values = self._place(_pack if may_pack else _lay_out, weights, dtype)
            has_shrunk = len(values) < _plain_bytes(weights, dtype)
            number = _PACKED_FORMAT if has_shrunk else _FORMATS[dtype]
        row_count = input_count if products == "float32" else _pair_count(input_count, products)
        field = values, number, _panel_count(weights), row_count, _NO_GROUPS
        return Panels(field, output_count, input_count, products)

    def _pack_quantised(self, weights: Sequence[QuantisedWeight]) -> Panels:
        first, (output_count, input_count) = weights[0], weights[0].shape
        for weight in weights:
            weight.check()
            checked("codes", weight.codes.contiguous(), torch.uint8, *first.codes.shape)
        (_, group_count), dtype = _shape_and_type([weight.scales for weight in weights])
        word = torch.uint8 if first.format == "fp8" else torch.int32
        codes = self._place(_lay_out, [w.codes.contiguous().view(word) for w in weights], word)
        groups = (
            self._place(_lay_out, [_scales_and_zero_points(weight) for weight in weights], dtype),
            *(_FORMATS[dtype], group_count, first.group_size, first.zero_points is not None),
            None if first.group_ids is None else first.group_ids.to(torch.int32, copy=True),
        )
        panel_count = _panel_count([weight.codes for weight in weights])
        field = codes, _QUANTISED_FORMATS[first.format], panel_count, input_count, groups
        return Panels(field, output_count, input_count, is_quantised=True)

    def _place(
        self,
        make: Callable[[Sequence[Tensor], torch.dtype], Tensor],
        weights: Sequence[Tensor],
        dtype: torch.dtype,
    ) -> Tensor:
        sources = [weight.detach().contiguous() for weight in weights]
        # The function's name is hashed into the shared weights' file, so renaming it ends sharing
        # with other releases.
        form = f"{make.__name__} {dtype} {_REVISION}"
        placed = self._memory.place(form, sources, lambda: make(sources, dtype))
        self.weight_bytes += len(placed)
        return placed


def _scales_and_zero_points(weight: QuantisedWeight) -> Tensor:
    if weight.zero_points is None:
        return weight.scales
    return torch.stack([weight.scales, weight.zero_points.to(weight.scales.dtype)], 2).flatten(1)


def _panel_count(weights: Sequence[Tensor]) -> int:
    return -(-len(weights[0]) * len(weights) // _PANEL_COLUMNS)


def _pair_count(input_count: int, products: Products) -> int:
    multiple = _PADDING_PAIRS if products == "int16" else 1
    return -(-input_count // (2 * multiple)) * multiple


def _plain_bytes(weights: Sequence[Tensor], dtype: torch.dtype) -> int:
    return _panel_count(weights) * weights[0].shape[1] * _PANEL_COLUMNS * dtype.itemsize


def _lay_out(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Give each of `weights` an equal share of every panel's columns, padded with zeros."""
    output_count, input_count = weights[0].shape
    share = _PANEL_COLUMNS // len(weights)
    full_count, left_over = divmod(output_count, share)
    panels = torch.empty(_panel_count(weights), input_count, len(weights), share, dtype=dtype)
    panels[-1] = 0
    # Each target is [panel, output, input].
    for target, weight in zip(panels.permute(2, 0, 3, 1), weights, strict=True):
        full, rest = torch.split(weight, [full_count * share, left_over])
        target[:full_count] = full.reshape(full_count, share, input_count)
        target[-1, :left_over] = rest
    return panels.view(-1).view(torch.uint8)


def _pack(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Pack bf16 weights into 12 bits, or lay them out plain if they would not shrink."""
    packed = torch.empty(_plain_bytes(weights, dtype), dtype=torch.uint8)
    addresses = array("Q", (weight.data_ptr() for weight in weights))
    byte_count = load_library().staffel_pack(
        packed.data_ptr(), len(packed), *addresses.buffer_info(), *weights[0].shape
    )
    return packed[:byte_count] if byte_count else _lay_out(weights, dtype)


def _lay_out_int16(
    weights: Sequence[Tensor], dtype: torch.dtype, is_packed: bool = False
) -> Tensor:
    """Round bf16 weights to int16, in groups with a scale each."""
    addresses = array("Q", (weight.data_ptr() for weight in weights))
    arguments = is_packed, *addresses.buffer_info(), *weights[0].shape
    write = load_library().staffel_pack_int16
    panels = torch.empty(write(None, *arguments), dtype=torch.uint8)
    write(panels.data_ptr(), *arguments)
    return panels


def _pack_int16(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return _lay_out_int16(weights, dtype, is_packed=True)


def _shape_and_type(weights: Sequence[Tensor]) -> tuple[torch.Size, torch.dtype]:
    for weight in weights:
        if weight.dtype not in _FORMATS:
            raise ValueError(f"weights must be bf16, fp16 or fp32, not {weight.dtype}")
    if any(w.dim() != 2 or w.numel() == 0 or w.shape != weights[0].shape for w in weights):
        shapes = [list(weight.shape) for weight in weights]
        raise ValueError(f"weights must have one shape [outputs, inputs], not {shapes}")
    return weights[0].shape, torch.promote_types(weights[0].dtype, weights[-1].dtype)
