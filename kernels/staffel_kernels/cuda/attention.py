"""Paged attention on tensor cores, for prefill and decode in one batch, with GQA or MLA.

It uses an online softmax, whose `State` is each row's highest score, sum of weights and weighted
values so far. With EXACT, a tile that is not split still goes segment by segment and merges them as
the split-KV path does, so that splitting changes no bit.
"""

import math
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cuda.grouped_weights import load_tile
from staffel_kernels.cuda.launcher import Launcher, blocks, jit, padded
from staffel_kernels.cuda.matrices import add_matmul
from staffel_kernels.cuda.work_items import ITEM_WORDS, MERGE_WORDS, SLOT_VALUES, WorkItems
from staffel_kernels.interface.batch import Rows

State = tuple[tl.tensor, tl.tensor, tl.tensor]  # quoted in kernels, or Triton evaluates it

_PAGE = tl.constexpr(PAGE_TOKENS)
_LOWEST = tl.constexpr(-1e30)  # finite, so that a row that sees no key yet has no NaN
_MERGED_AT_ONCE = 16
_GRID_LIMIT = 65_535


@dataclass(frozen=True)
class Operands:
    """One layer's attention. Its cache is given as views of shape [page, KV head, token, size].

    With MLA, `keys` holds the latents, which are the values too, and `ropes` the rest of each key.
    """

    out: Rows
    queries: Tensor  # each row starts with the query heads
    scale: float
    keys: Tensor
    values: Tensor | None = None
    ropes: Tensor | None = None
    query_ropes: Tensor | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of KV heads, the query heads of each, and their size."""
        _, kv_head_count, _, size = self.keys.shape
        return kv_head_count, self.out.values.shape[1] // size // kv_head_count, size


@jit
def _no_keys(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> "State":
    zeros = tl.zeros((ROWS,), tl.float32)
    return zeros + _LOWEST, zeros, tl.zeros((ROWS, BLOCK), tl.float32)


@jit
def _scan(
    state: "State",
    queries: "tuple[tl.tensor, ...]",
    keys: tl.tensor,
    values: tl.tensor,
    ropes: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: float,
    PAGE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,  # false where every row sees every key
) -> "State":
    top, total, out = state
    query, query_rope, positions = queries
    for first in range(start, stop, KEYS):
        slots = first + tl.arange(0, KEYS)
        is_key = slots < stop
        page = tl.load(pages + slots // _PAGE, is_key, 0).to(tl.int64)
        places = page * PAGE_STRIDE + slots % _PAGE * (SIZE + ROPE_SIZE)
        columns = tl.arange(0, query.shape[1])
        key = load_tile(keys + places, is_key, columns, SIZE)
        scores = add_matmul(tl.zeros((query.shape[0], KEYS), tl.float32), query, key)
        if ropes is not None:
            rope = load_tile(ropes + places, is_key, tl.arange(0, query_rope.shape[1]), ROPE_SIZE)
            scores = add_matmul(scores, query_rope, rope)
        if CAUSAL:
            scores = tl.where(slots[None, :] <= positions[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, kept = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        value = key if values is None else load_tile(values + places, is_key, columns, SIZE)
        out *= kept[:, None]
        out = tl.dot(weights.to(query.dtype), value.to(query.dtype), out, input_precision="ieee")
        top, total = new_top, total * kept + tl.sum(weights, 1)
    return top, total, out


@jit
def _merged(state: "State", later: "State") -> "State":
    top = tl.maximum(state[0], later[0])
    kept, added = tl.exp2(state[0] - top), tl.exp2(later[0] - top)
    # Spelt out, because the compiler could fuse either multiply, and not always the same one.
    total = tl.fma(state[1], kept, later[1] * added)
    kept = tl.broadcast_to(kept[:, None], state[2].shape)
    return top, total, tl.fma(state[2], kept, later[2] * added[:, None])


@jit
def _attend(
    out: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    queries: tl.tensor,
    query_ropes: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    ropes: tl.tensor,
    page_table: tl.tensor,
    totals: tl.tensor,
    items: tl.tensor,
    scale: float,
    QUERY_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    EXACT: tl.constexpr,
    SEGMENT: tl.constexpr,
    FEWEST: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    kv_head, item_count, columns = tl.program_id(0), tl.load(totals), tl.arange(0, BLOCK)
    keys += kv_head * _PAGE * SIZE
    if values is not None:
        values += kv_head * _PAGE * SIZE
    for turn in range(tl.program_id(1), item_count, tl.num_programs(1)):
        # A prompt's last tiles see the most keys, so they go first.
        item = items + (item_count - 1 - turn) * ITEM_WORDS
        pages = page_table + tl.load(item).to(tl.int64) * TABLE_STRIDE
        first_token, count, length = tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
        first_row, slot = tl.load(item + 4), tl.load(item + 7).to(tl.int64)
        start, stop = tl.multiple_of(tl.load(item + 5), KEYS), tl.load(item + 6)

        rows = first_row + tl.arange(0, ROWS)
        is_row, heads = rows < count * GROUP, kv_head * GROUP + rows % GROUP
        tokens = (first_token + rows // GROUP).to(tl.int64)
        token_heads = tokens * (KV_HEADS * GROUP) + heads
        query = load_tile(queries + tokens * QUERY_STRIDE + heads * SIZE, is_row, columns, SIZE)
        query_rope = query
        if ropes is not None:
            own_ropes = query_ropes + token_heads * ROPE_SIZE
            query_rope = load_tile(own_ropes, is_row, tl.arange(0, ROPE_BLOCK), ROPE_SIZE)
        tile = query, query_rope, length - count + rows // GROUP

        state = _no_keys(ROWS, BLOCK)
        if EXACT:
            for first in range(start, stop, SEGMENT):
                segment = _scan(
                    _no_keys(ROWS, BLOCK), tile, keys, values, ropes, pages,
                    first, tl.minimum(first + SEGMENT, stop), scale,
                    PAGE_STRIDE, SIZE, ROPE_SIZE, KEYS, True,
                )  # fmt: skip
                state = _merged(state, segment)
        else:
            if FEWEST > 1:
                seen_by_all = (length - count + first_row // GROUP) // KEYS * KEYS
                middle = tl.maximum(start, tl.minimum(seen_by_all, stop))
                state = _scan(
                    state, tile, keys, values, ropes, pages, start, middle, scale,
                    PAGE_STRIDE, SIZE, ROPE_SIZE, KEYS, False,
                )  # fmt: skip
                start = middle
            state = _scan(
                state, tile, keys, values, ropes, pages, start, stop, scale,
                PAGE_STRIDE, SIZE, ROPE_SIZE, KEYS, True,
            )  # fmt: skip

        top, total, weighted = state
        inside = is_row[:, None] & (columns < SIZE)[None, :]
        if slot >= 0:
            places = (slot * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
            tl.store(sums + 2 * places, top, is_row)
            tl.store(sums + 2 * places + 1, total, is_row)
            tl.store(slots + places[:, None] * SIZE + columns[None, :], weighted, inside)
        else:
            targets = out + token_heads[:, None] * SIZE + columns[None, :]
            tl.store(targets, weighted / total[:, None], inside)


@jit
def _merge(
    out: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    totals: tl.tensor,
    merges: tl.tensor,
    LANES: tl.constexpr,  # how many parts are merged side by side
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    kv_head, columns = tl.program_id(0), tl.arange(0, BLOCK)
    for turn in range(tl.program_id(1), tl.load(totals + 1), tl.num_programs(1)):
        merge = merges + turn * MERGE_WORDS
        head = tl.load(merge).to(tl.int64) + kv_head * GROUP
        first_slot = tl.load(merge + 1).to(tl.int64)
        part_count, row = tl.load(merge + 2), tl.load(merge + 3)
        state = _no_keys(LANES, BLOCK)
        for start in range(0, part_count, LANES):
            numbers = start + tl.arange(0, LANES)
            is_part = numbers < part_count
            places = ((first_slot + numbers) * KV_HEADS + kv_head) * ROWS + row
            part = (
                tl.load(sums + 2 * places, is_part, _LOWEST),
                tl.load(sums + 2 * places + 1, is_part, 0.0),
                load_tile(slots + places * SIZE, is_part, columns, SIZE),
            )
            state = _merged(state, part)
        top, total, weighted = state
        shares = tl.exp2(top - tl.max(top))
        result = tl.sum(weighted * shares[:, None], 0) / tl.sum(total * shares)
        tl.store(out + head * SIZE + columns, result, columns < SIZE)


def attend(launch: Launcher, operands: Operands, work: WorkItems) -> None:
    """Launch attention for one layer's planned items."""
    (kv_head_count, group, size), tiling, batch = operands.sizes, work.tiling, work.batch
    rope_size = 0 if operands.ropes is None else operands.ropes.shape[3]
    slots = launch.scratch("slots", SLOT_VALUES, dtype=torch.float32)
    sums = launch.scratch("sums", 2 * (SLOT_VALUES // size), dtype=torch.float32)
    token_bound = launch.bound(operands.out)
    sequence_bound = launch.bound(Rows(batch.page_table, batch.sequence_count))
    sequence_bound = min(sequence_bound, token_bound // tiling.fewest)
    rows = min(token_bound, tiling.most * sequence_bound) * group
    tiles = max(blocks(rows, tiling.rows), sequence_bound)
    programs = blocks(tiling.programs, kv_head_count)
    max_parts = blocks(batch.page_table.shape[1] * PAGE_TOKENS, tiling.segment)
    shared = kv_head_count, group, size, padded(size, 16), tiling.rows
    # About a program for each tile, and enough to fill the card. They take further items in turn.
    launch(
        _attend,
        (kv_head_count, min(tiles * max_parts, max(tiles, programs), _GRID_LIMIT)),
        *(operands.out.values, slots, sums, operands.queries, operands.query_ropes),
        *(operands.keys, operands.values, operands.ropes, batch.page_table),
        *(work.totals, work.items, operands.scale * math.log2(math.e)),
        *(operands.queries.stride(0), batch.page_table.stride(0), operands.keys.stride(0)),
        *(rope_size, padded(rope_size, 16), tiling.keys, launch.deterministic),
        *(tiling.segment, tiling.fewest, *shared),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if max_parts > 1:
        launch(
            _merge,
            (kv_head_count, min(rows, 4 * programs)),
            *(operands.out.values, slots, sums, work.totals, work.merges),
            *(1 if launch.deterministic else _MERGED_AT_ONCE, *shared),
        )
