"""MoE experts as grouped matmuls, with nothing read back by the host.

A pair is a token and one of its top-k experts. Each expert first lists its pairs. The lists are cut
into tiles, and a program finds its own tile from the lists' lengths.
"""

from collections.abc import Iterable
from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from staffel_kernels.cuda.grouped_weights import GroupedWeights
from staffel_kernels.cuda.launcher import Launcher, blocks, jit, jit_for_any, padded
from staffel_kernels.cuda.products import multiply, split_buffers
from staffel_kernels.cuda.tiles import MatmulTile, expert_tiles
from staffel_kernels.cuda.tuning import Work, row_bucket
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.quantised import concatenated
from staffel_kernels.interface.shapes import Activation
from staffel_kernels.interface.weights import ExpertWeights, TopK

_COLUMNS = 1024


@jit
def _list_pairs(
    lists: tl.tensor,
    lengths: tl.tensor,
    topk_ids: tl.tensor,
    count: tl.tensor,
    first: int,
    CAPACITY: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, pair_count = tl.program_id(0).to(tl.int64), tl.load(count) * TOP_K
    length = tl.zeros((), tl.int32)
    for start in range(0, pair_count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        is_own = tl.load(topk_ids + pairs, pairs < pair_count, -1) == first + expert
        places = length + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(lists + expert * CAPACITY + places, pairs, is_own)
        length += tl.sum(is_own.to(tl.int32))
    tl.store(lengths + expert, length)


@jit_for_any("x_height")
def _grouped_matmul(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    x_height: int,
    values: tl.tensor,
    scales: tl.tensor,
    spilled: tl.tensor,
    group_ids: tl.tensor,
    biases: tl.tensor,  # one for each row of the weights
    parts: tl.tensor,
    ended: tl.tensor,
    lists: tl.tensor,
    lengths: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    CAPACITY: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # of x
) -> None:
    tile, experts = tl.program_id(1), tl.arange(0, EXPERTS_BLOCK)
    pair_counts = tl.load(lengths + experts, experts < FORM.count, 0)
    tiles = tl.cdiv(pair_counts, TILE.rows)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32)).to(tl.int64)
    if expert < FORM.count:
        first = (tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE.rows
        members = first + tl.arange(0, TILE.rows)
        is_member = members < tl.load(lengths + expert)
        pairs = tl.load(lists + expert * CAPACITY + members, is_member, 0).to(tl.int64)
        multiply(
            out, pairs, (x, x_scales, x_height), pairs // PAIRS_PER_ROW, is_member,
            (values, scales, spilled, group_ids), biases, expert, tl.program_id(0),
            (parts, ended), FORM, TILE, ACTIVATION,
        )  # fmt: skip


@jit
def _combine(
    out: tl.tensor,
    results: tl.tensor,
    topk_ids: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    first: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(count):
        inside, total = columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
        if ADD:
            total = tl.load(out + row * WIDTH + columns, inside, 0.0).to(tl.float32)
        for rank in tl.static_range(TOP_K):
            pair = row * TOP_K + rank
            expert = tl.load(topk_ids + pair) - first
            is_held = inside & (expert >= 0) & (expert < EXPERTS)
            result = tl.load(results + pair * WIDTH + columns, is_held, 0.0).to(tl.float32)
            total += result * tl.load(weights + pair)
        tl.store(out + row * WIDTH + columns, total, inside)


class TritonExperts:
    def __init__(
        self,
        launch: Launcher,
        weights: Iterable[ExpertWeights],
        first: int,
        total: int,
        activation: Activation,
    ) -> None:
        experts = list(weights)
        self._launch, self._first, self._count = launch, first, len(experts)
        self._total = total or first + len(experts)
        self._gate_up = GroupedWeights(launch, [concatenated([e.gate, e.up]) for e in experts])
        self._down = GroupedWeights(launch, [expert.down for expert in experts])
        self._activation = activation
        self._biases: dict[GroupedWeights, Tensor] = {}
        if biases := [expert.biases for expert in experts if expert.biases]:
            if len(biases) < len(experts):
                raise ValueError("all experts or none must have biases")
            gate_up = torch.cat([half for gate, up, _ in biases for half in (gate, up)])
            down = torch.cat([down for _, _, down in biases])
            self._biases[self._gate_up] = launch.upload(gate_up, launch.dtype)
            self._biases[self._down] = launch.upload(down, launch.dtype)

    def forward(self, out: Rows, x: Rows, topk: TopK, *, add: bool = False) -> None:
        launch, count, bound = self._launch, self._count, self._launch.bound(x)
        (capacity, width), top_k = x.values.shape, topk.ids.shape[1]
        hidden = launch.scratch("expert hidden", capacity * top_k, self._down.form.inputs)
        results = launch.scratch("expert results", capacity * top_k, width)
        matmuls = (self._gate_up, hidden, x.values), (self._down, results, hidden)
        # Tuning overwrites the lists, so it comes first.
        tiles = [self._tile(*matmul, topk.ids, row_bucket(bound, capacity)) for matmul in matmuls]
        self._list(topk.ids, x.count)
        for matmul, tile in zip(matmuls, tiles, strict=True):
            self._matmul(*matmul, topk.ids, bound, tile)
        launch(
            _combine,
            (bound, blocks(width, _COLUMNS)),
            *(out.values, results, topk.ids, topk.weights, x.count, self._first),
            *(count, top_k, width, add, _COLUMNS),
        )

    def _lists(self, capacity: int) -> tuple[Tensor, Tensor]:
        scratch = partial(self._launch.scratch, dtype=torch.int32)
        return scratch("pairs", self._count, capacity), scratch("pair counts", self._count)

    def _list(self, ids: Tensor, count: Tensor) -> None:
        launch, (capacity, top_k) = self._launch, ids.shape
        launch(
            _list_pairs,
            (self._count,),
            *(*self._lists(capacity), ids, count, self._first, capacity, top_k, _COLUMNS),
        )

    def _matmul(
        self,
        grouped: GroupedWeights,
        out: Tensor,
        x: Tensor,
        ids: Tensor,
        bound: int,
        tile: MatmulTile,
    ) -> None:
        launch, count, (capacity, top_k) = self._launch, self._count, ids.shape
        is_gated = grouped is self._gate_up
        # Only an expert's last tile can be part full.
        tiles = min(count, bound * top_k) + bound * min(top_k, count) // tile.rows
        inputs = grouped.inputs_of(x, bound * (1 if is_gated else top_k))
        launch(
            _grouped_matmul,
            (blocks(grouped.form.outputs, tile.outputs), tiles, tile.parts),
            *(out, *inputs.arguments, *grouped.pointers, self._biases.get(grouped)),
            *(*split_buffers(launch), *self._lists(capacity), grouped.form, tile),
            *(self._activation if is_gated else None, padded(count), capacity),
            top_k if is_gated else 1,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _tile(
        self, grouped: GroupedWeights, out: Tensor, x: Tensor, ids: Tensor, tokens: int
    ) -> MatmulTile:
        launch, top_k = self._launch, ids.shape[1]

        def trial(tile: MatmulTile) -> Work:
            """Tokens that choose their experts at random."""
            scores = torch.rand(len(ids), self._total, generator=torch.Generator().manual_seed(0))
            upload = partial(launch.upload, dtype=torch.int32)
            self._list(upload(scores.topk(top_k).indices), upload(torch.tensor(tokens)))
            return partial(self._matmul, grouped, out, x, ids, tokens, tile)

        candidates = partial(expert_tiles, launch, grouped.form, tokens * top_k, self._total)
        task = "experts", grouped.form, grouped is self._gate_up, top_k, self._total, tokens
        return launch.tuner.choose(task, candidates, trial)
