"""Loads a tile of `GroupedWeights` in any format."""

import triton.language as tl

from staffel_kernels.cuda.four_bits import decode
from staffel_kernels.cuda.fp8 import from_fp8
from staffel_kernels.cuda.launcher import jit
from staffel_kernels.cuda.packing import unpack
from staffel_kernels.interface.quantised import INT4_MIDDLE
from staffel_kernels.interface.shapes import INPUT_RUN

_RUN, _MIDDLE = tl.constexpr(INPUT_RUN), tl.constexpr(INT4_MIDDLE)


@jit
def load_tile(starts: tl.tensor, is_live: tl.tensor, columns: tl.tensor, width: int) -> tl.tensor:
    """Load some columns of the rows that `starts` point to, with zeros outside them."""
    inside = is_live[:, None] & (columns < width)[None, :]
    return tl.load(starts[:, None] + columns[None, :], inside, 0.0)


@jit
def add_matmul(total: tl.tensor, x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """total + x @ weights.T"""
    return tl.dot(x, tl.trans(weights.to(x.dtype)), total, input_precision="ieee")


@jit
def is_below(numbers: tl.tensor, END: tl.constexpr) -> tl.tensor:
    """Mask a block of a range that is cut into such blocks. It costs nothing if they all fit."""
    is_whole: tl.constexpr = END // numbers.shape[0] * numbers.shape[0] == END
    return tl.full(numbers.shape, True, tl.int1) if is_whole else numbers < END


@jit
def load_columns(
    matrix: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    start: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load BLOCK columns of some rows, from a multiple of that on, with zeros outside them."""
    columns = start + tl.arange(0, BLOCK)
    inside = is_row[:, None] & is_below(columns, WIDTH)[None, :]
    return tl.load(matrix + rows[:, None] * WIDTH + columns[None, :], inside, 0.0)


@jit
def weight_tile(
    weights: "tuple[tl.tensor, ...]",
    matrix: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    start: int,
    FORM: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Load and decode K inputs of some rows from `start` on, with zeros outside the weights."""
    values, scales, spilled, _ = weights
    if FORM.format == "plain":
        tile = load_columns(values, rows, is_row, start, FORM.inputs, K)
    elif FORM.format == "packed":
        runs = start // _RUN + tl.arange(0, K // _RUN)
        run_count: tl.constexpr = (FORM.inputs + _RUN - 1) // _RUN
        inside = is_row[:, None] & is_below(runs, run_count)[None, :]
        tile = unpack(values, scales, spilled, rows, runs, inside, FORM.rows, run_count)
        if FORM.inputs % _RUN.value:
            is_input = start + tl.arange(0, K) < FORM.inputs
            tile = tl.where(is_input[None, :], tile.to(tl.float32), 0.0)
    else:
        # An instruction takes two 16-bit numbers, but scales of another type would lose bits.
        exact: tl.constexpr = DTYPE if scales.dtype.element_ty == DTYPE else tl.float32
        tile = _dequantised(weights, matrix, rows, is_row, start, FORM, K, exact)
    return tile.to(DTYPE)


@jit
def _dequantised(
    weights: "tuple[tl.tensor, ...]",
    matrix: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    start: int,
    FORM: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    values, scales, _, group_ids = weights
    if FORM.format == "fp8":
        tile = from_fp8(load_columns(values, rows, is_row, start, FORM.inputs, K)).to(DTYPE)
        unit = 1.0
    else:
        words = load_columns(values, rows, is_row, start // 8, FORM.inputs // 8, K // 8)
        tile, unit = decode(words, FORM.format == "fp4", DTYPE)
    run: tl.constexpr = 1 if FORM.has_group_ids else _RUN  # inputs that are known to be alike
    runs = start // run + tl.arange(0, K // run)
    is_run = is_below(runs, FORM.inputs // run)
    if FORM.has_group_ids:
        groups = tl.load(group_ids + matrix * FORM.inputs + runs, is_run, 0)
    else:
        groups = runs // (FORM.group_size // run)
    inside = is_row[:, None] & is_run[None, :]
    stride: tl.constexpr = 2 * FORM.rows if FORM.has_zero_points else FORM.rows
    places = scales + rows[:, None] + groups.to(tl.int64)[None, :] * stride
    tile = tl.reshape(tile, (rows.shape[0], K // run, run))
    if FORM.has_zero_points:
        tile += _times(tl.load(places + FORM.rows, inside, 0.0), -1 / unit, DTYPE)[:, :, None]
    elif FORM.format == "int4":
        tile -= _times(tl.full((), _MIDDLE, tl.float32), 1 / unit, DTYPE)
    tile *= _times(tl.load(places, inside, 0.0), unit, DTYPE)[:, :, None]
    return tl.reshape(tile, (rows.shape[0], K))


@jit
def _times(x: tl.tensor, factor: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return x.to(DTYPE) * tl.cast(factor, DTYPE)
