"""The paged KV caches for GQA and MLA, in the layout that native/cache.h describes."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cpu.arguments import NO_ROWS, Field, checked, indices_field, pack, rows_field
from staffel_kernels.cpu.launcher import Launcher
from staffel_kernels.cpu.library import load_library
from staffel_kernels.cpu.memory import reserve
from staffel_kernels.interface.batch import Batch, Rows
from staffel_kernels.interface.blocks import DirectCopier
from staffel_kernels.interface.caches import LatentHeads, LatentRows
from staffel_kernels.interface.shapes import AttentionShape, LatentShape

_TILE_COLUMNS = 32


class _Pages:
    """The base of both caches. MLA's is the one whose keys are longer than its values."""

    def __init__(
        self,
        launcher: Launcher,
        shape: AttentionShape | LatentShape,
        page_count: int,
        kv_heads: int,
        key_size: int,
        value_size: int,
    ) -> None:
        layers = shape.layer_count
        if min(layers, shape.head_count, kv_heads, value_size, page_count) < 1:
            raise ValueError(f"a cache of {page_count} pages of {shape} is empty")
        self._rope_size = key_size - value_size or key_size
        if self._rope_size % 2 or shape.head_count % kv_heads:
            raise ValueError(f"{shape} needs an even size to rotate and equal groups of heads")
        self._launcher = launcher
        self._shape = shape
        self._page_count = page_count
        value_width = -(-value_size // _TILE_COLUMNS) * _TILE_COLUMNS
        stride = max(value_width, key_size)
        entry_bytes = PAGE_TOKENS * (stride + key_size * (key_size == value_size)) * 2
        # With huge pages, the first token would commit 2 MB for every layer and head.
        entries = reserve(layers * kv_heads * page_count * entry_bytes, huge_pages=False)
        sizes = (key_size, value_size, value_width, stride)
        self._cache: Field = (entries, layers, kv_heads, page_count, *sizes)
        self._struct = array("Q", pack(self._cache))
        self.blocks = DirectCopier(shape.block_bytes, self._read_block, self._write_block)

    def _store(self, layer: int, rows: Field, cos_sin_cache: Tensor, batch: Batch) -> None:
        self._launcher.launch(
            "rotate_and_store",
            cache=self._cache,
            layer=self._checked_layer(layer),
            head_count=self._shape.head_count,
            rows=rows,
            cos_sin_cache=checked(
                "cos_sin_cache", cos_sin_cache, torch.float32, None, self._rope_size
            ),
            position_count=len(cos_sin_cache),
            positions=indices_field("positions", batch.positions),
            slots=indices_field("slots", batch.slots),
        )

    def _attend(self, layer: int, rows: Field, scale: float, batch: Batch) -> None:
        self._launcher.launch(
            "attend",
            cache=self._cache,
            layer=self._checked_layer(layer),
            head_count=self._shape.head_count,
            rows=rows,
            scale=float(scale),
            sequence_count=checked("sequence_count", batch.sequence_count, torch.int32),
            sequence_starts=indices_field("sequence_starts", batch.sequence_starts),
            positions=indices_field("positions", batch.positions),
            page_table=checked("page_table", batch.page_table, torch.int32, None, None),
            table_height=batch.page_table.shape[0],
            table_width=batch.page_table.shape[1],
        )

    def _read_block(self, page: int, block: memoryview) -> None:
        data = self._checked_block(page, block)
        load_library().staffel_read_block(self._struct.buffer_info()[0], page, data.ctypes.data)

    def _write_block(self, page: int, block: memoryview) -> None:
        data = self._checked_block(page, block)
        load_library().staffel_write_block(self._struct.buffer_info()[0], page, data.ctypes.data)

    def _checked_layer(self, layer: int) -> int:
        if not 0 <= layer < self._shape.layer_count:
            raise ValueError(f"layer {layer} is out of range")
        return layer

    def _checked_block(self, page: int, block: memoryview) -> NDArray[np.uint8]:
        if not 0 <= page < self._page_count:
            raise ValueError(f"page {page} is out of range")
        return np.frombuffer(block, dtype=np.uint8)


class CpuKvCache(_Pages):
    def __init__(self, launcher: Launcher, shape: AttentionShape, page_count: int) -> None:
        size = shape.head_size
        super().__init__(launcher, shape, page_count, shape.kv_head_count, size, size)
        self._qkv_width = (shape.head_count + 2 * shape.kv_head_count) * size
        self._out_width = shape.head_count * size

    def rotate_and_store(self, layer: int, qkv: Rows, cos_sin_cache: Tensor, batch: Batch) -> None:
        rows = rows_field("qkv", qkv, self._qkv_width), NO_ROWS, NO_ROWS
        self._store(layer, rows, cos_sin_cache, batch)

    def attend(self, layer: int, out: Rows, qkv: Rows, scale: float, batch: Batch) -> None:
        rows = rows_field("out", out, self._out_width), rows_field("qkv", qkv, self._qkv_width)
        self._attend(layer, (*rows, NO_ROWS), scale, batch)


class CpuLatentCache(_Pages):
    def __init__(self, launcher: Launcher, shape: LatentShape, page_count: int) -> None:
        size = shape.latent_size
        super().__init__(launcher, shape, page_count, 1, size + shape.rope_size, size)
        self._latent_size = size

    def rotate_and_store(
        self, layer: int, rows: LatentRows, cos_sin_cache: Tensor, batch: Batch
    ) -> None:
        latents = rows_field("latents", rows.latents, self._latent_size)
        key_ropes = rows_field("key_ropes", rows.key_ropes, self._rope_size)
        self._store(layer, (self._query_ropes(rows), latents, key_ropes), cos_sin_cache, batch)

    def attend(self, layer: int, out: Rows, rows: LatentRows, scale: float, batch: Batch) -> None:
        width = self._shape.head_count * self._latent_size
        fields = rows_field("out", out, width), rows_field("queries", rows.queries, width)
        self._attend(layer, (*fields, self._query_ropes(rows)), scale, batch)

    def attend_unabsorbed(
        self, layer: int, out: Rows, heads: LatentHeads, scale: float, batch: Batch
    ) -> None:
        """`attend` leaves out no row, so that prefill and decode are bit-identical."""

    def _query_ropes(self, rows: LatentRows) -> Field:
        width = self._shape.head_count * self._rope_size
        return rows_field("query_ropes", rows.query_ropes, width)
