"""Inputs for kernels, made so that reading or writing the wrong place shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.interface.batch import Batch, Rows
from staffel_kernels.interface.blocks import fill_from
from staffel_kernels.interface.caches import Cache
from staffel_kernels.interface.shapes import NO_SLOT, CacheShape

SPARE_ROWS = 2
NO_PAGE = 2**30


def int32(values: int | Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def poisoned(count: int, width: int) -> Rows:
    return Rows(torch.full((count + SPARE_ROWS, width), torch.nan), int32(count))


def rows_of(values: Tensor) -> Rows:
    rows = poisoned(*values.shape)
    rows.values[: len(values)] = values
    return rows


def live(rows: Rows) -> Tensor:
    """The counted rows, after checking that the others are still poisoned."""
    assert rows.values[int(rows.count) :].isnan().all()
    return rows.values[: int(rows.count)]


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


def random_cos_sin_cache(position_count: int, head_size: int) -> Tensor:
    angles = torch.rand(position_count, head_size // 2) * 2 * torch.pi
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def poison_pages(cache: Cache, shape: CacheShape, page_count: int) -> None:
    write_blocks(cache, dict.fromkeys(range(page_count), b"\xff" * shape.block_bytes))


def write_blocks(cache: Cache, blocks: dict[int, bytes]) -> None:
    assert cache.blocks.write_blocks(list(blocks), fill_from(iter(blocks.values()))) == len(blocks)


def read_blocks(cache: Cache, pages: Sequence[int]) -> list[bytes]:
    return list(map(bytes, cache.blocks.read_blocks(pages)))


def scattered_pages(lengths: Sequence[int]) -> list[list[int]]:
    counts = [-(-length // PAGE_TOKENS) for length in lengths]
    return [pages.tolist() for pages in torch.randperm(sum(counts)).split(counts)]


@dataclass(frozen=True)
class Chunk:
    """One sequence's share of a step."""

    pages: list[int]
    positions: range
    batch_slot: int = 0


def batch_of(chunks: Sequence[Chunk], token_ids: Sequence[int] = ()) -> Batch:
    """A step that asks for the logits of every row. Tokens in a page of -1 get NO_SLOT."""
    tokens = [(chunk.pages, position) for chunk in chunks for position in chunk.positions]
    width = max(len(chunk.pages) for chunk in chunks)
    return Batch(
        token_count=int32(len(tokens)),
        sequence_count=int32(len(chunks)),
        logit_count=int32(len(tokens)),
        token_ids=int32(token_ids),
        positions=int32([position for _, position in tokens]),
        slots=int32(
            [
                max(pages[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS, NO_SLOT)
                for pages, p in tokens
            ]
        ),
        sequence_starts=int32([0, *accumulate(len(chunk.positions) for chunk in chunks)]),
        batch_slots=int32([chunk.batch_slot for chunk in chunks]),
        page_table=torch.stack([int32((c.pages + [NO_PAGE] * width)[:width]) for c in chunks]),
        logit_rows=int32(range(len(tokens))),
    )
