"""Kernels that take a row at a time: norms and gathers."""

import triton.language as tl
from torch import Tensor

from staffel_kernels.cuda.launcher import Launcher, blocks, jit, padded
from staffel_kernels.interface.batch import Rows

_COLUMNS = 1024


@jit
def _normed(x: tl.tensor, weight: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight


@jit
def _add_rms_norm(
    out: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    count: tl.tensor,
    eps: float,
    delta_scale: float,
    sum_scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row < tl.load(count):
        places, inside = row * WIDTH + columns, columns < WIDTH
        x = tl.load(residual + places, inside, 0.0)
        if delta is not None:
            added = tl.load(delta + places, inside, 0.0).to(tl.float32) * delta_scale
            x = ((x.to(tl.float32) + added) * sum_scale).to(x.dtype)
            tl.store(residual + places, x, inside)
        gains = tl.load(weight + columns, inside, 0.0)
        tl.store(out + places, _normed(x, gains, eps, WIDTH), inside)


def add_rms_norm(
    launch: Launcher,
    out: Rows,
    residual: Rows,
    delta: Rows | None,
    weight: Tensor,
    eps: float,
    delta_scale: float,
    sum_scale: float,
) -> None:
    width = len(weight)
    launch(
        _add_rms_norm,
        (launch.bound(out),),
        *(out.values, residual.values, delta and delta.values, weight, out.count),
        *(float(eps), float(delta_scale), float(sum_scale), width, padded(width)),
        num_warps=8 if width > 2048 else 4,
    )


@jit
def _norm_heads(
    x: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row < tl.load(count):
        own, inside = tl.program_id(1) * SIZE + columns, columns < SIZE
        head, gains = x + row * WIDTH + own, tl.load(weights + own, inside, 0.0)
        tl.store(head, _normed(tl.load(head, inside, 0.0), gains, eps, SIZE), inside)


def norm_heads(launch: Launcher, x: Rows, weights: Tensor, eps: float) -> None:
    head_count, size = weights.shape
    launch(
        _norm_heads,
        (launch.bound(x), head_count),
        *(x.values, weights, x.count, float(eps), x.values.shape[1], size, padded(size)),
        num_warps=4 if size > 256 else 1,
    )


@jit
def _sum_squares(
    out: tl.tensor,
    x: tl.tensor,
    count: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row < tl.load(count):
        values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        tl.store(out + row, tl.sum(values * values) * scale)


def sum_squares(launch: Launcher, out: Rows, x: Rows, scale: float) -> None:
    width = x.values.shape[1]
    launch(
        _sum_squares,
        (launch.bound(x),),
        *(out.values, x.values, x.count, float(scale), width, padded(width)),
        num_warps=8 if width > 2048 else 4,
    )


@jit
def _norm_rows(
    x: tl.tensor,
    mean_squares: tl.tensor,
    weight: tl.tensor,
    count: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(count):
        own, inside = x + row * WIDTH + columns, columns < WIDTH
        gains = tl.load(weight + columns, inside, 0.0) * tl.rsqrt(tl.load(mean_squares + row) + eps)
        tl.store(own, tl.load(own, inside, 0.0).to(tl.float32) * gains, inside)


def norm_rows(launch: Launcher, x: Rows, mean_squares: Rows, weight: Tensor, eps: float) -> None:
    width = x.values.shape[1]
    launch(
        _norm_rows,
        (launch.bound(x), blocks(width, _COLUMNS)),
        *(x.values, mean_squares.values, weight, x.count, float(eps), width, _COLUMNS),
    )


@jit
def _take_rows(
    out: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    length: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(count):
        index, inside = tl.load(indices + row).to(tl.int64), columns < WIDTH
        is_held = inside & (index >= 0) & (index < length)
        values = tl.load(table + index * WIDTH + columns, is_held, 0.0)
        tl.store(out + row * WIDTH + columns, values, inside)


def take_rows(launch: Launcher, out: Rows, table: Tensor, indices: Tensor) -> None:
    """out = table[indices], and zeros where there is no such row."""
    length, width = table.shape
    launch(
        _take_rows,
        (launch.bound(out), blocks(width, _COLUMNS)),
        *(out.values, table, indices, out.count, length, width, _COLUMNS),
    )
