"""Dense matmuls: cuBLAS's, or a Triton one that is batch invariant and reads every format."""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from staffel_kernels.cuda.activations import swiglu
from staffel_kernels.cuda.fp8 import ROW_MULTIPLE
from staffel_kernels.cuda.grouped_weights import GroupedWeights
from staffel_kernels.cuda.launcher import Launcher, blocks, jit, jit_for_any
from staffel_kernels.cuda.products import multiply, split_buffers
from staffel_kernels.cuda.scaled_mm import ScaledMm
from staffel_kernels.cuda.tiles import MatmulTile, matmul_tiles
from staffel_kernels.cuda.tuning import Work, row_bucket
from staffel_kernels.cuda.weight_tiles import weight_tile
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.quantised import Weight, concatenated
from staffel_kernels.interface.shapes import Activation

_LOOKED_UP_ROWS, _LOOKED_UP_INPUTS = 16, 128


@jit_for_any("x_height")
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    x_height: int,
    values: tl.tensor,
    scales: tl.tensor,
    spilled: tl.tensor,
    group_ids: tl.tensor,
    bias: tl.tensor,
    parts: tl.tensor,
    ended: tl.tensor,
    count: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    first, row_count = tl.program_id(0) * TILE.rows, tl.load(count)
    if first < row_count:
        tokens = first + tl.arange(0, TILE.rows)
        head, column_tile = tl.program_id(1) % FORM.count, tl.program_id(1) // FORM.count
        heads = tokens.to(tl.int64) * FORM.count + head
        multiply(
            out, heads, (x, x_scales, x_height), heads, tokens < row_count,
            (values, scales, spilled, group_ids), bias, head.to(tl.int64), column_tile,
            (parts, ended), FORM, TILE, ACTIVATION,
        )  # fmt: skip


@jit
def _look_up(
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    spilled: tl.tensor,
    group_ids: tl.tensor,
    token_ids: tl.tensor,
    count: tl.tensor,
    first_id: int,
    scale: float,
    FORM: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
) -> None:
    tokens, start = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N), tl.program_id(1) * K
    is_token, inputs = tokens < tl.load(count), start + tl.arange(0, K)
    ids = tl.load(token_ids + tokens, is_token, 0).to(tl.int64) - first_id
    is_held = is_token & (ids >= 0) & (ids < FORM.rows)
    weights = values, scales, spilled, group_ids
    tile = weight_tile(weights, 0, ids, is_held, start, FORM, K, tl.float32)
    inside = is_token[:, None] & (inputs < FORM.inputs)[None, :]
    tl.store(out + tokens[:, None] * FORM.inputs + inputs[None, :], tile * scale, inside)


class _Matmul:
    """x @ weights.T for each of a row's heads, with a bias or a gated activation."""

    def __init__(
        self,
        launch: Launcher,
        weights: GroupedWeights,
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        self._launch, self._weights = launch, weights
        self._bias, self._activation = bias, activation
        self._scaled_mm = ScaledMm.of(launch, weights, bias)

    def matmul(self, out: Rows, x: Rows) -> None:
        launch, form, dtype = self._launch, self._weights.form, out.values.dtype

        def trial(tile: MatmulTile | None) -> Work:
            count = launch.upload(torch.tensor(bucket, dtype=torch.int32))
            launch.bounds[count] = bucket
            results = launch.empty(bucket + ROW_MULTIPLE, out.values.shape[1], dtype=dtype)
            return partial(self._run, Rows(results, count), Rows(x.values, count), tile)

        bucket = row_bucket(launch.bound(x), len(x.values))
        has_library = self._has_library(out)
        task = "matmul", form, self._activation, dtype, has_library, bucket
        candidates = partial(matmul_tiles, launch, form, bucket, has_library)
        self._run(out, x, launch.tuner.choose(task, candidates, trial))

    def _has_library(self, out: Rows) -> bool:
        """Whether cuBLAS can do it."""
        form = self._weights.form
        if self._scaled_mm:
            return self._scaled_mm.takes(out)
        # It adds a bias only to a result of the inputs' type.
        is_widened = self._bias is not None and out.values.dtype != self._launch.dtype
        return form.format == "plain" and form.count == 1 and not is_widened

    def _run(self, out: Rows, x: Rows, tile: MatmulTile | None) -> None:
        """Without a tile, cuBLAS does it."""
        launch, weights, count = self._launch, self._weights, self._launch.bound(x)
        if tile:
            column_tiles = weights.form.count * blocks(weights.form.outputs, tile.outputs)
            launch(
                _matmul,
                (blocks(count, tile.rows), column_tiles, tile.parts),
                *(out.values, *weights.inputs_of(x.values, count).arguments, *weights.pointers),
                *(self._bias, *split_buffers(launch), x.count),
                *(weights.form, tile, self._activation),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            return
        sums = out
        if self._activation:
            sums = Rows(launch.scratch("halves", len(x.values), weights.form.outputs), x.count)
        if self._scaled_mm:
            self._scaled_mm.matmul(sums, x)
        elif count:
            device = launch.device
            device.linear(sums.values[:count], x.values[:count], weights.values[0], self._bias)
        if self._activation:
            swiglu(launch, out, sums.values, self._activation)


class TritonMatrix(_Matmul):
    def __init__(self, launch: Launcher, weight: Weight, bias: Tensor | None = None) -> None:
        bias = None if bias is None else launch.upload(bias, launch.dtype)
        super().__init__(launch, GroupedWeights(launch, [weight]), bias)

    def look_up(self, out: Rows, token_ids: Tensor, scale: float = 1, first_id: int = 0) -> None:
        launch, weights = self._launch, self._weights
        launch(
            _look_up,
            (
                blocks(launch.bound(out), _LOOKED_UP_ROWS),
                blocks(weights.form.inputs, _LOOKED_UP_INPUTS),
            ),
            *(out.values, *weights.pointers, token_ids, out.count, first_id, float(scale)),
            *(weights.form, _LOOKED_UP_INPUTS, _LOOKED_UP_ROWS),
        )


class TritonSwiGlu(_Matmul):
    def __init__(self, launch: Launcher, gate: Weight, up: Weight, activation: Activation) -> None:
        both = GroupedWeights(launch, [concatenated([gate, up])])
        super().__init__(launch, both, activation=activation)


class TritonHeadMatrices(_Matmul):
    def __init__(self, launch: Launcher, weights: Tensor) -> None:
        super().__init__(launch, GroupedWeights(launch, list(weights)))

    @property
    def plain(self) -> Tensor:
        """The weights as [heads, outputs, inputs], unless they are packed."""
        return self._weights.values
