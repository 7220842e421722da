"""The sparse indexer's cache, in the layout that native/index_keys.h describes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cpu.arguments import (
    Field,
    checked,
    checked_index,
    indices_field,
    rope_field,
    rows_field,
    selection_field,
    sequences_field,
)
from staffel_kernels.cpu.launcher import Launcher
from staffel_kernels.cpu.memory import reserve
from staffel_kernels.interface.batch import Batch
from staffel_kernels.interface.blocks import DirectCopier
from staffel_kernels.interface.caches import IndexerRows, LayerNorm
from staffel_kernels.interface.shapes import IndexerShape


class CpuIndexerCache:
    def __init__(self, launcher: Launcher, shape: IndexerShape, page_count: int) -> None:
        if min(shape.layer_count, shape.head_count, shape.head_size, shape.top_k, page_count) < 1:
            raise ValueError(f"a cache of {page_count} pages of {shape} is empty")
        self._launcher = launcher
        self._shape = shape
        self._page_count = page_count
        entries = reserve(page_count * shape.block_bytes, huge_pages=False)
        self._keys = entries.numpy().view(np.uint16)
        self._keys = self._keys.reshape(shape.layer_count, page_count, -1, PAGE_TOKENS)
        self._cache: Field = (entries, page_count, shape.head_count, shape.head_size)
        self.blocks = DirectCopier(shape.block_bytes, self._read_block, self._write_block)

    def rotate_and_store(
        self, layer: int, rows: IndexerRows, norm: LayerNorm, cos_sin_cache: Tensor, batch: Batch
    ) -> None:
        size = self._shape.head_size
        self._launcher.launch(
            "index_store",
            cache=self._cache,
            layer=checked_index("layer", layer, self._shape.layer_count),
            queries=rows_field("queries", rows.queries, self._shape.head_count * size),
            keys=rows_field("keys", rows.keys, size),
            weight=checked("weight", norm.weight, torch.float32, size),
            bias=checked("bias", norm.bias, torch.float32, size),
            eps=float(norm.eps),
            rope=rope_field(cos_sin_cache, size, batch),
            slots=indices_field("slots", batch.slots),
        )

    def select(self, layer: int, selected: Tensor, rows: IndexerRows, batch: Batch) -> None:
        shape = self._shape
        self._launcher.launch(
            "index_select",
            cache=self._cache,
            layer=checked_index("layer", layer, shape.layer_count),
            selection=selection_field(selected, shape.top_k),
            queries=rows_field("queries", rows.queries, shape.head_count * shape.head_size),
            head_weights=rows_field("head_weights", rows.head_weights, shape.head_count),
            sequences=sequences_field(batch),
        )

    def _read_block(self, page: int, block: memoryview) -> None:
        stored = self._as_block(page)
        np.frombuffer(block, np.uint16).reshape(stored.shape)[:] = stored

    def _write_block(self, page: int, block: memoryview) -> None:
        stored = self._as_block(page)
        stored[:] = np.frombuffer(block, np.uint16).reshape(stored.shape)

    def _as_block(self, page: int) -> NDArray[np.uint16]:
        """View a page as [layer, token, head size]."""
        return self._keys[:, checked_index("page", page, self._page_count)].swapaxes(1, 2)
