"""The state of recurrent layers: snapshots in pages, and each batch slot's recent inputs."""

import torch

from staffel_kernels.cuda.block_copies import WholePageCopier
from staffel_kernels.cuda.convolution import RING_TOKENS as CONVOLUTION_RING
from staffel_kernels.cuda.convolution import convolve
from staffel_kernels.cuda.launcher import Launcher
from staffel_kernels.cuda.recurrence import RING_TOKENS, LayerState, scan
from staffel_kernels.interface.batch import Batch, Rows
from staffel_kernels.interface.caches import Convolution, Recurrence
from staffel_kernels.interface.shapes import CONV_TAPS, RecurrentShape


class TritonRecurrentCache:
    def __init__(
        self, launch: Launcher, shape: RecurrentShape, page_count: int, slot_count: int
    ) -> None:
        self._launch, self._shape = launch, shape
        pages = launch.empty(page_count, shape.block_bytes // 4, dtype=torch.float32)
        self.blocks = WholePageCopier(launch.device, pages)
        layer_count, size = shape.layer_count, shape.layer_count * shape.matrix_floats
        self._matrices = pages[:, :size].view(page_count, layer_count, -1)
        self._histories = pages[:, size:].view(page_count, layer_count, CONV_TAPS - 1, -1)

        rings, (_, keys, values) = (layer_count, slot_count), shape.channel_widths
        gate_count = shape.head_count * (2 if shape.rule == "delta" else 1)
        self._recent_inputs = launch.empty(*rings, CONVOLUTION_RING, shape.channel_count)
        self._recent_rows = launch.empty(*rings, RING_TOKENS, keys + values)
        self._recent_gates = launch.empty(*rings, RING_TOKENS, gate_count, dtype=torch.float32)

    def convolve(
        self, layer: int, out: Rows, x: Rows, convolution: Convolution, batch: Batch
    ) -> None:
        histories, rings = self._histories[:, layer], self._recent_inputs[layer]
        convolve(self._launch, out, x, convolution, histories, rings, batch)

    def scan(
        self, layer: int, out: Rows, qkv: Rows, gates: Rows, recurrence: Recurrence, batch: Batch
    ) -> None:
        rings = self._recent_rows[layer], self._recent_gates[layer]
        state = LayerState(self._matrices[:, layer], *rings)
        scan(self._launch, self._shape, out, qkv, gates, recurrence, state, batch)
