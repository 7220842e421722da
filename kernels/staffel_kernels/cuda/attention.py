"""Paged attention on tensor cores, for prefill and decode in one batch, with GQA or MLA.

With EXACT, a tile that is not split still goes segment by segment and merges them as the split-KV
path does, so that splitting changes no bit. Segments start at fixed positions, even in a window.
"""

import math
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cuda.launcher import Launcher, blocks, jit, padded
from staffel_kernels.cuda.online_softmax import LOWEST, merged, no_keys, scan_keys, sink_weights
from staffel_kernels.cuda.weight_tiles import load_tile
from staffel_kernels.cuda.work_items import ITEM_WORDS, MERGE_WORDS, SLOT_VALUES, WorkItems
from staffel_kernels.interface.batch import Rows

_PAGE = tl.constexpr(PAGE_TOKENS)
_FP16_MAX = tl.constexpr(torch.finfo(torch.float16).max)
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
    sinks: Tensor | None = None
    selected: Tensor | None = None  # MLA's slots for each row, in place of a page table
    stored_scales: tuple[float, float] = (1.0, 1.0)  # of an FP8 cache's keys and values

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of KV heads, the query heads of each, and their size."""
        _, kv_head_count, _, size = self.keys.shape
        return kv_head_count, self.out.values.shape[1] // size // kv_head_count, size


@jit
def _for_cache(query: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """An FP8 cache is multiplied in fp16, to which one instruction widens two of its numbers."""
    if keys.dtype.element_ty == tl.uint8 and query.dtype == tl.bfloat16:
        query = tl.clamp(query.to(tl.float32), -_FP16_MAX, _FP16_MAX).to(tl.float16)
    return query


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
    sinks: tl.tensor,
    page_table: tl.tensor,
    lookaheads: tl.tensor,
    totals: tl.tensor,
    items: tl.tensor,
    scale: float,
    value_scale: float,
    QUERY_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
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
        positions = length - count + rows // GROUP
        last_seen = positions
        if lookaheads is not None:
            last_seen += tl.load(lookaheads + tokens, is_row, 0)
        tile = _for_cache(query, keys), _for_cache(query_rope, keys), positions, last_seen

        state = no_keys(ROWS, BLOCK)
        if EXACT:
            for first in range(start // SEGMENT * SEGMENT, stop, SEGMENT):
                segment = scan_keys(
                    no_keys(ROWS, BLOCK), tile, keys, values, ropes, pages,
                    tl.maximum(first, start), tl.minimum(first + SEGMENT, stop), scale,
                    PAGE, PAGE_STRIDE, SIZE, ROPE_SIZE, KEYS, WINDOW, True,
                )  # fmt: skip
                state = merged(state, segment)
        else:
            if FEWEST > 1 and not WINDOW:
                seen_by_all = (length - count + first_row // GROUP) // KEYS * KEYS
                middle = tl.maximum(start, tl.minimum(seen_by_all, stop))
                state = scan_keys(
                    state, tile, keys, values, ropes, pages, start, middle, scale,
                    PAGE, PAGE_STRIDE, SIZE, ROPE_SIZE, KEYS, WINDOW, False,
                )  # fmt: skip
                start = middle
            state = scan_keys(
                state, tile, keys, values, ropes, pages, start, stop, scale,
                PAGE, PAGE_STRIDE, SIZE, ROPE_SIZE, KEYS, WINDOW, True,
            )  # fmt: skip

        top, total, weighted = state
        weighted *= value_scale
        inside = is_row[:, None] & (columns < SIZE)[None, :]
        if slot >= 0:
            places = (slot * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
            tl.store(sums + 2 * places, top, is_row)
            tl.store(sums + 2 * places + 1, total, is_row)
            tl.store(slots + places[:, None] * SIZE + columns[None, :], weighted, inside)
        else:
            if sinks is not None:
                total += sink_weights(tl.load(sinks + heads), top)
            targets = out + token_heads[:, None] * SIZE + columns[None, :]
            tl.store(targets, weighted / total[:, None], inside)


@jit
def _merge(
    out: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    sinks: tl.tensor,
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
        state = no_keys(LANES, BLOCK)
        for start in range(0, part_count, LANES):
            numbers = start + tl.arange(0, LANES)
            is_part = numbers < part_count
            places = ((first_slot + numbers) * KV_HEADS + kv_head) * ROWS + row
            part = (
                tl.load(sums + 2 * places, is_part, LOWEST),
                tl.load(sums + 2 * places + 1, is_part, 0.0),
                load_tile(slots + places * SIZE, is_part, columns, SIZE),
            )
            state = merged(state, part)
        top, total, weighted = state
        shares = tl.exp2(top - tl.max(top))
        whole = tl.sum(total * shares)
        if sinks is not None:
            whole += sink_weights(tl.load(sinks + head % (KV_HEADS * GROUP)), tl.max(top))
        result = tl.sum(weighted * shares[:, None], 0) / whole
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
    table, paging = batch.page_table, (PAGE_TOKENS, operands.keys.stride(0))
    if operands.selected is not None:  # a slot is a page of one token
        table, paging = operands.selected, (1, operands.keys.stride(2))
    most_keys = table.shape[1] * paging[0]
    if work.window and not batch.lookahead:
        most_keys = min(most_keys, work.window + tiling.rows)
    key_scale, value_scale = operands.stored_scales
    max_parts = blocks(most_keys, tiling.segment)
    shared = kv_head_count, group, size, padded(size, 16), tiling.rows
    # About a program for each tile, and enough to fill the card. They take further items in turn.
    launch(
        _attend,
        (kv_head_count, min(tiles * max_parts, max(tiles, programs), _GRID_LIMIT)),
        *(operands.out.values, slots, sums, operands.queries, operands.query_ropes),
        *(operands.keys, operands.values, operands.ropes, operands.sinks, table),
        batch.lookahead and batch.lookahead.counts,
        *(work.totals, work.items, operands.scale * key_scale * math.log2(math.e), value_scale),
        *(operands.queries.stride(0), table.stride(0), *paging),
        *(rope_size, padded(rope_size, 16), tiling.keys, work.window, launch.deterministic),
        *(tiling.segment, tiling.fewest, *shared),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if max_parts > 1:
        launch(
            _merge,
            (kv_head_count, min(rows, 4 * programs)),
            *(operands.out.values, slots, sums, operands.sinks, work.totals, work.merges),
            *(1 if launch.deterministic else _MERGED_AT_ONCE, *shared),
        )
