"""The activation functions of gates and gated MLPs, in plain torch."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from staffel_kernels.interface.shapes import Activation, GateFunction

GATE_FUNCTIONS: Mapping[GateFunction, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def activate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if activation.function != "clamped":
        return GATE_FUNCTIONS[activation.function](gate) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
