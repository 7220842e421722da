"""The cache of a sparse indexer's keys. Its pages lie layer by layer, as the latent cache's do."""

import torch
import triton.language as tl
from torch import Tensor

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cuda.block_copies import GpuCopier
from staffel_kernels.cuda.launcher import Launcher, jit, padded
from staffel_kernels.cuda.rope import rotate
from staffel_kernels.cuda.token_selection import select
from staffel_kernels.interface.batch import Batch
from staffel_kernels.interface.caches import IndexerRows, LayerNorm
from staffel_kernels.interface.shapes import IndexerShape


@jit
def _store_index_keys(
    queries: tl.tensor,
    keys: tl.tensor,
    pages: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cos_sin_cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTATED: tl.constexpr,
    ROTATED_BLOCK: tl.constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS_BLOCK)
    if token < tl.load(count):
        cos_sin = cos_sin_cache + tl.load(positions + token).to(tl.int64) * ROTATED
        own = queries + (token * HEADS + heads) * SIZE
        rotate(own, own, heads < HEADS, cos_sin, ROTATED, ROTATED_BLOCK)

        half: tl.constexpr = ROTATED // 2
        columns = tl.arange(0, BLOCK)
        inside, is_rotated = columns < SIZE, columns < ROTATED
        x = tl.load(keys + token * SIZE + columns, inside, 0.0).to(tl.float32)
        x = tl.where(inside, x - tl.sum(x) / SIZE, 0.0)
        x *= tl.rsqrt(tl.sum(x * x) / SIZE + eps)
        x = x * tl.load(weight + columns, inside, 0.0) + tl.load(bias + columns, inside, 0.0)
        partners = tl.gather(x, (columns + half) % ROTATED, 0)
        cos = tl.load(cos_sin + columns % half, is_rotated, 1.0)
        sin = tl.load(cos_sin + half + columns % half, is_rotated, 0.0)
        x = x * cos + tl.where(columns < half, -partners, partners) * sin
        slot = tl.load(slots + token).to(tl.int64)
        tl.store(pages + slot * SIZE + columns, x, inside & (slot >= 0))


class TritonIndexerCache:
    def __init__(self, launch: Launcher, shape: IndexerShape, page_count: int) -> None:
        self._launch, self._shape = launch, shape
        page = PAGE_TOKENS, shape.head_size
        self._pages = launch.empty(shape.layer_count, page_count, *page, dtype=torch.bfloat16)
        self.blocks = GpuCopier(launch, self._pages)

    def rotate_and_store(
        self, layer: int, rows: IndexerRows, norm: LayerNorm, cos_sin_cache: Tensor, batch: Batch
    ) -> None:
        launch = self._launch
        sizes = self._shape.head_count, self._shape.head_size, cos_sin_cache.shape[1]
        launch(
            _store_index_keys,
            (launch.bound(rows.keys),),
            *(rows.queries.values, rows.keys.values, self._pages[layer], norm.weight, norm.bias),
            *(cos_sin_cache, batch.positions, batch.slots, batch.token_count, float(norm.eps)),
            *(number for each in sizes for number in (each, padded(each))),
        )

    def select(self, layer: int, selected: Tensor, rows: IndexerRows, batch: Batch) -> None:
        select(self._launch, selected, rows, self._pages[layer], batch)
