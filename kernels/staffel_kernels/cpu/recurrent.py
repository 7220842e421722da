"""The state of recurrent layers, in the layout that native/recurrent.h describes."""

import numpy as np
import torch

from staffel_kernels.cpu.arguments import (
    Field,
    checked,
    checked_index,
    indices_field,
    rows_field,
    sequences_field,
)
from staffel_kernels.cpu.launcher import Launcher
from staffel_kernels.cpu.memory import reserve
from staffel_kernels.interface.batch import Batch, Rows
from staffel_kernels.interface.blocks import DirectCopier
from staffel_kernels.interface.caches import Convolution, Recurrence
from staffel_kernels.interface.shapes import CONV_TAPS, RecurrentShape

_HUGE_PAGE_BYTES = 2 << 20


class CpuRecurrentCache:
    def __init__(
        self, launcher: Launcher, shape: RecurrentShape, page_count: int, slot_count: int
    ) -> None:
        heads = shape.head_count, shape.key_head_count, shape.key_size, shape.value_size
        sizes = page_count, slot_count, shape.layer_count, *heads
        if min(sizes) < 1:
            raise ValueError(
                f"a cache of {page_count} pages and {slot_count} slots of {shape} is empty"
            )
        if shape.head_count % shape.key_head_count:
            raise ValueError(f"{shape} needs equal groups of heads")
        self._launcher = launcher
        self._shape = shape
        # Huge pages only where one that is touched is mostly used.
        pages, rings = (
            reserve(count * size, huge_pages=size >= _HUGE_PAGE_BYTES)
            for count, size in ((page_count, shape.block_bytes), (slot_count, shape.slot_bytes))
        )
        self._pages = pages.numpy().reshape(page_count, shape.block_bytes)
        self._cache: Field = (pages, rings, *sizes)
        self.blocks = DirectCopier(shape.block_bytes, self._read_block, self._write_block)

    def convolve(
        self, layer: int, out: Rows, x: Rows, convolution: Convolution, batch: Batch
    ) -> None:
        channels = self._shape.channel_count
        self._launcher.launch(
            "convolve",
            step=self._step(layer, batch),
            out=rows_field("out", out, channels),
            x=rows_field("x", x, channels),
            weights=checked("weights", convolution.weights, torch.float32, CONV_TAPS, channels),
            bias=checked("bias", convolution.bias, torch.float32, channels),
        )

    def scan(
        self, layer: int, out: Rows, qkv: Rows, gates: Rows, recurrence: Recurrence, batch: Batch
    ) -> None:
        shape, heads, skip = self._shape, self._shape.head_count, recurrence.skip
        if (skip is None) != (shape.rule == "delta"):
            raise ValueError("Mamba-2 needs a skip for each head, and the delta rule has none")
        self._launcher.launch(
            "scan",
            step=self._step(layer, batch),
            out=rows_field("out", out, heads * shape.value_size),
            qkv=rows_field("qkv", qkv, shape.channel_count),
            gates=rows_field("gates", gates, 2 * heads if skip is None else heads),
            rates=checked("rates", recurrence.rates, torch.float32, heads),
            step_bias=checked("step_bias", recurrence.step_bias, torch.float32, heads),
            skip=None if skip is None else checked("skip", skip, torch.float32, heads),
        )

    def _step(self, layer: int, batch: Batch) -> Field:
        layer = checked_index("layer", layer, self._shape.layer_count)
        batch_slots = indices_field("batch_slots", batch.batch_slots)
        return self._cache, layer, sequences_field(batch), batch_slots

    # numpy releases the GIL while it copies.
    def _read_block(self, page: int, block: memoryview) -> None:
        stored = self._pages[checked_index("page", page, len(self._pages))]
        np.frombuffer(block, np.uint8)[:] = stored

    def _write_block(self, page: int, block: memoryview) -> None:
        self._pages[checked_index("page", page, len(self._pages))] = np.frombuffer(block, np.uint8)
