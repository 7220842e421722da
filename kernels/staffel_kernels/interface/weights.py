"""Weights as a back end takes them, and the layers that it makes of them."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from staffel_kernels.interface.batch import Rows


@dataclass(frozen=True)
class Int4Weight:
    """A weight of shape [outputs, inputs] whose values are (nibble - 8) * scale."""

    words: Tensor  # int32 [outputs, inputs / 8], the first input in the lowest nibble
    scales: Tensor  # [outputs, inputs / INT4_GROUP]


@dataclass(frozen=True)
class ExpertWeights:
    gate: Tensor | Int4Weight
    up: Tensor | Int4Weight
    down: Tensor | Int4Weight
    biases: tuple[Tensor, Tensor, Tensor] | None = None  # of the gate, up and down projections


@dataclass(frozen=True)
class TopK:
    """The experts that the MoE router chose for each row, best first, and their weights."""

    ids: Tensor  # int32 [capacity, top k]
    weights: Tensor  # float32 [capacity, top k]


class Linear(Protocol):
    """A layer's weights. The method of `Kernels` that made it says what `matmul` computes."""

    def matmul(self, out: Rows, x: Rows) -> None: ...


class Matrix(Linear, Protocol):
    """A plain linear layer, which can also serve as an embedding table."""

    def look_up(self, out: Rows, token_ids: Tensor, scale: float = 1, first_id: int = 0) -> None:
        """out = weight[token_ids - first_id] * scale, and zeros where there is no such row.

        This lets a tied embedding and head be stored once, and each rank hold a slice of them.
        """


class Experts(Protocol):
    def forward(self, out: Rows, x: Rows, topk: TopK, *, add: bool = False) -> None:
        """out = the weighted sum of the top-k experts' outputs, plus `out` if `add`.

        Experts that other ranks hold count as zero.
        """
