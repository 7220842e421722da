"""Elementwise kernels: the activations of gated MLPs, gates, and the soft cap of logits."""

import math

import triton.language as tl
from torch import Tensor

from staffel_kernels.cuda.launcher import Launcher, blocks, jit
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.shapes import Activation, GateFunction

_COLUMNS = 1024
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@jit
def activated(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """Apply a `GateFunction`."""
    if FUNCTION == "sigmoid":
        result = 1 / (1 + tl.exp(-x))
    elif FUNCTION == "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        result = x / (1 + tl.exp(-(x + 0.044715 * x * x * x) * _GELU_SLOPE))
    else:
        result = x / (1 + tl.exp(-x))
    return result


@jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Join the projections by an `Activation`."""
    if ACTIVATION.function == "clamped":
        limit: tl.constexpr = 1.0 * ACTIVATION.limit
        gate = tl.minimum(gate, limit)
        result = gate / (1 + tl.exp(-ACTIVATION.alpha * gate)) * (tl.clamp(up, -limit, limit) + 1)
    else:
        result = activated(gate, tl.constexpr(ACTIVATION.function)) * up
    return result


@jit
def _swiglu(
    out: tl.tensor,
    halves: tl.tensor,
    count: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(count):
        gates, inside = halves + row * 2 * WIDTH + columns, columns < WIDTH
        gate, up = tl.load(gates, inside, 0.0), tl.load(gates + WIDTH, inside, 0.0)
        product = gated(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
        tl.store(out + row * WIDTH + columns, product, inside)


def swiglu(launch: Launcher, out: Rows, halves: Tensor, activation: Activation) -> None:
    """out = activation(gate, up), where each row of `halves` holds the gates and then the ups."""
    width = out.values.shape[1]
    grid = launch.bound(out), blocks(width, _COLUMNS)
    launch(_swiglu, grid, out.values, halves, out.count, activation, width, _COLUMNS)


@jit
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    count: tl.tensor,
    FUNCTION: tl.constexpr,
    GATES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(count):
        own, inside = x + row * WIDTH + columns, columns < WIDTH
        if GATES == 1:
            gate = tl.load(gates + row)
        else:
            gate = tl.load(gates + row * WIDTH + columns, inside, 0.0)
        values = tl.load(own, inside, 0.0).to(tl.float32)
        tl.store(own, values * activated(gate.to(tl.float32), FUNCTION), inside)


def gate(launch: Launcher, x: Rows, gates: Rows, function: GateFunction) -> None:
    width = x.values.shape[1]
    launch(
        _gate,
        (launch.bound(x), blocks(width, _COLUMNS)),
        *(x.values, gates.values, x.count, function, gates.values.shape[1], width, _COLUMNS),
    )


@jit
def _soft_cap(
    logits: tl.tensor, count: tl.tensor, cap: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(count):
        own, inside = logits + row * WIDTH + columns, columns < WIDTH
        x = tl.load(own, inside, 0.0).to(tl.float32) / cap
        tl.store(own, cap * (1 - 2 / (1 + tl.exp(2 * x))), inside)


def soft_cap(launch: Launcher, logits: Rows, cap: float) -> None:
    width = logits.values.shape[1]
    grid = launch.bound(logits), blocks(width, _COLUMNS)
    launch(_soft_cap, grid, logits.values, logits.count, float(cap), width, _COLUMNS)
