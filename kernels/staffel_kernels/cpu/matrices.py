"""Dense matrices and embedding tables."""

import torch
from torch import Tensor

from staffel_kernels.cpu.arguments import checked, indices_field, rows_field
from staffel_kernels.cpu.packer import Packer
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.quantised import Weight
from staffel_kernels.interface.shapes import Activation


def bias_copy(bias: Tensor, output_count: int) -> Tensor:
    copy = bias.detach().to(torch.float32, copy=True)
    return checked("bias", copy, torch.float32, output_count)


class CpuMatrix:
    def __init__(self, packer: Packer, weight: Weight, bias: Tensor | None) -> None:
        self._packer = packer
        self._panels = packer.pack(weight, products=packer.products)
        self._bias = None if bias is None else bias_copy(bias, self._panels.output_count)

    def matmul(self, out: Rows, x: Rows) -> None:
        self._packer.matmul("linear", out, x, [self._panels], self._bias)

    def look_up(self, out: Rows, token_ids: Tensor, scale: float = 1, first_id: int = 0) -> None:
        if self._panels.is_quantised:
            raise ValueError("a quantised matrix cannot be an embedding table")
        self._packer.launcher.launch(
            "look_up",
            out=rows_field("out", out, self._panels.input_count),
            weights=self._panels.field,
            token_ids=indices_field("token_ids", token_ids),
            first_id=first_id,
            id_count=self._panels.output_count,
            scale=float(scale),
        )


class CpuSwiGlu:
    def __init__(self, packer: Packer, gate: Weight, up: Weight, activation: Activation) -> None:
        self._activation = activation
        self._packer = packer
        self._panels = packer.pack(gate, up, products=packer.products)

    def matmul(self, out: Rows, x: Rows) -> None:
        self._packer.matmul("swiglu", out, x, [self._panels], activation=self._activation)


class CpuHeadMatrices:
    def __init__(self, packer: Packer, weights: Tensor) -> None:
        if weights.dim() != 3 or len(weights) == 0:
            raise ValueError(f"weights must be [heads, outputs, inputs], not {list(weights.shape)}")
        self._packer = packer
        self._heads = [packer.pack(weight) for weight in weights]

    def matmul(self, out: Rows, x: Rows) -> None:
        self._packer.matmul("linear", out, x, self._heads)
