"""One tile of a matmul, for dense layers and experts alike.

It is computed transposed, as weights @ x.T. Hopper's tensor cores take 64 rows of their first
operand, even from registers, and as few as 16 of the second. So decoded weights never go back to
shared memory, and a few tokens waste little.

A matmul with too few tiles to fill the card divides its inputs into parts (split-K). The last part
of a tile to end adds them up, always in the same order.
"""

import torch
import triton.language as tl
from torch import Tensor

from staffel_kernels.cuda.activations import gated
from staffel_kernels.cuda.launcher import Launcher, jit
from staffel_kernels.cuda.tiles import SPLIT_TILES, SPLIT_VALUES
from staffel_kernels.cuda.weight_tiles import add_matmul, is_below, load_columns, weight_tile


def split_buffers(launch: Launcher) -> tuple[Tensor, Tensor]:
    """The parts' sums, and for each tile how many have ended, which is 0 between launches."""
    return (
        launch.scratch("parts", SPLIT_VALUES, dtype=torch.float32),
        launch.scratch("ended parts", SPLIT_TILES, dtype=torch.int32, is_zeroed=True),
    )


@jit
def multiply(
    out: tl.tensor,
    out_rows: tl.tensor,
    x: "tuple[tl.tensor, ...]",  # the arguments of `Inputs`
    x_rows: tl.tensor,
    is_token: tl.tensor,
    weights: "tuple[tl.tensor, ...]",
    biases: tl.tensor,  # one for each row of the weights
    matrix: tl.tensor,
    column_tile: tl.tensor,
    split: "tuple[tl.tensor, ...]",
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,  # with one, a matrix has the gates and then the ups
) -> None:
    """Multiply some rows of x with one matrix. The grid's last axis counts the parts."""
    halves: tl.constexpr = 1 if ACTIVATION is None else 2
    width: tl.constexpr = FORM.outputs // halves
    N: tl.constexpr = TILE.outputs // halves
    lanes = tl.arange(0, TILE.outputs)
    columns = column_tile * N + lanes % N
    rows = matrix * FORM.outputs + lanes // N * width + columns
    is_row = tl.full(lanes.shape, True, tl.int1) if width % N == 0 else columns < width
    total = _sum_products(x, x_rows, is_token, weights, matrix, rows, is_row, FORM, TILE)
    is_last = True
    if TILE.parts > 1:
        total, is_last = _sum_parts(total, is_token, split, TILE.parts)
    if is_last:
        if biases is not None:
            total += tl.load(biases + rows, is_row, 0.0).to(tl.float32)[:, None]
        if ACTIVATION is not None:
            gate, up = tl.split(tl.permute(tl.reshape(total, (2, N, total.shape[1])), (1, 2, 0)))
            result = gated(gate, up, ACTIVATION)
        else:
            result = total
        own = column_tile * N + tl.arange(0, N)
        inside = is_below(own, width)[:, None] & is_token[None, :]
        tl.store(out + out_rows[None, :] * width + own[:, None], result, inside)


@jit
def _sum_products(
    x: "tuple[tl.tensor, ...]",
    x_rows: tl.tensor,
    is_token: tl.tensor,
    weights: "tuple[tl.tensor, ...]",
    matrix: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    x_values, x_scales, _ = x
    M: tl.constexpr = TILE.rows
    N: tl.constexpr = TILE.outputs
    K: tl.constexpr = TILE.inputs
    steps: tl.constexpr = (FORM.inputs + K - 1) // K
    part = tl.program_id(2) if TILE.parts > 1 else 0
    total = tl.zeros((N, M), tl.float32)
    for step in range(part * steps // TILE.parts, (part + 1) * steps // TILE.parts):
        start = step * K
        given = load_columns(x_values, x_rows, is_token, start, FORM.inputs, K)
        if x_scales is None:
            tile = weight_tile(weights, matrix, rows, is_row, start, FORM, K, given.dtype)
            total = add_matmul(total, tile, given)
        else:
            # Hopper's FP8 tensor cores keep too few bits of a sum, so they sum a tile at a time.
            tile = load_columns(weights[0], rows, is_row, start, FORM.inputs, K)
            products = tl.dot(tile, tl.trans(given))
            if FORM.group_size < FORM.inputs:
                group = start // FORM.group_size
                products *= _scales(x, x_rows, is_token, weights, rows, is_row, group, FORM)
            total += products
    if x_scales is not None and FORM.group_size >= FORM.inputs:
        total *= _scales(x, x_rows, is_token, weights, rows, is_row, 0, FORM)
    return total


@jit
def _scales(
    x: "tuple[tl.tensor, ...]",
    x_rows: tl.tensor,
    is_token: tl.tensor,
    weights: "tuple[tl.tensor, ...]",
    rows: tl.tensor,
    is_row: tl.tensor,
    group: int,
    FORM: tl.constexpr,
) -> tl.tensor:
    of_weights = tl.load(weights[1] + group * FORM.rows + rows, is_row, 0.0)
    return of_weights[:, None] * tl.load(x[1] + group * x[2] + x_rows, is_token, 0.0)[None, :]


@jit
def _sum_parts(
    own: tl.tensor, is_token: tl.tensor, split: "tuple[tl.tensor, ...]", PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Store this part's sums. Returns those of all parts, if it is the last to end."""
    parts, ended = split
    N: tl.constexpr = own.shape[0]
    M: tl.constexpr = own.shape[1]
    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    places = parts + tile * (PARTS * M * N) + tl.arange(0, N)[:, None] + tl.arange(0, M) * N
    tl.store(places + tl.program_id(2) * (M * N), own, is_token[None, :])
    tl.debug_barrier()
    is_last = tl.atomic_add(ended + tile, 1) == PARTS - 1
    total = tl.zeros((N, M), tl.float32)
    if is_last:
        tl.store(ended + tile, 0)
        for part in tl.static_range(PARTS):
            total += tl.load(places + part * (M * N), is_token[None, :], 0.0, cache_modifier=".cg")
    return total, is_last
