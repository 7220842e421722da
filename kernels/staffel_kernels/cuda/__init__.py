"""The kernels in Triton, for NVIDIA's GPUs from Ampere on.

Weights and activations are bf16 or fp16, and sums float32. Offsets into buffers are 64-bit.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
import triton
from torch import Tensor

from staffel_kernels.cuda.activations import gate, soft_cap
from staffel_kernels.cuda.caches import TritonKvCache, TritonLatentCache
from staffel_kernels.cuda.device import Device
from staffel_kernels.cuda.experts import TritonExperts
from staffel_kernels.cuda.graph_runner import GRAPH_SIZES, CudaGraphRunner
from staffel_kernels.cuda.indexer import TritonIndexerCache
from staffel_kernels.cuda.launcher import Launcher
from staffel_kernels.cuda.lora import TritonLora
from staffel_kernels.cuda.matrices import TritonHeadMatrices, TritonMatrix, TritonSwiGlu
from staffel_kernels.cuda.recurrent_cache import TritonRecurrentCache
from staffel_kernels.cuda.routing import route
from staffel_kernels.cuda.rows import add_rms_norm, norm_heads, norm_rows, sum_squares, take_rows
from staffel_kernels.cuda.tuning import Tuner
from staffel_kernels.cuda.vision import TritonVisionKernels
from staffel_kernels.interface.batch import Batch, Rows
from staffel_kernels.interface.quantised import Weight
from staffel_kernels.interface.shapes import (
    SILU,
    Activation,
    AttentionShape,
    GateFunction,
    IndexerShape,
    LatentShape,
    RecurrentShape,
    Routing,
)
from staffel_kernels.interface.weights import ExpertWeights, LoraPart, TopK


class TritonKernels:
    def __init__(
        self,
        device: Device,
        deterministic: bool = False,
        dtype: torch.dtype = torch.bfloat16,
        graph_sizes: Sequence[int] = GRAPH_SIZES,
        packed: bool = False,
        tile_folder: Path | None = None,
        is_sharded: bool = False,
    ) -> None:
        """`deterministic` makes the kernels batch invariant, at some cost in speed.

        `packed` keeps bf16 weights in 12 bits, and uses Triton's matmul instead of cuBLAS's.
        With a `tile_folder`, tile sizes are tuned on the card and kept there. `is_sharded` says
        that other ranks compute some of the same layers, and must get the same bits.
        """
        tuner = Tuner(device, tile_folder)
        self._launch = Launcher(device, dtype, deterministic, packed, tuner, is_sharded)
        self.packs_weights = packed and dtype == torch.bfloat16
        self._graph_sizes = graph_sizes
        self.device = device.place
        self.dtype = dtype
        self.vision = TritonVisionKernels(self._launch)
        # A change to the bits of any result needs a new id.
        self.numerics_id = "cuda-3" + "-fp16" * (dtype == torch.float16)
        if deterministic:
            self.numerics_id += f"-{device.kind}-triton{triton.__version__}"
            if self.packs_weights and device.kind != "sm90":  # Triton orders their products anew
                self.numerics_id += "-packed"

    @property
    def weight_bytes(self) -> int:
        return self._launch.weight_bytes

    def matrix(self, weight: Weight, bias: Tensor | None = None) -> TritonMatrix:
        return TritonMatrix(self._launch, weight, bias)

    def swiglu(self, gate: Weight, up: Weight, activation: Activation = SILU) -> TritonSwiGlu:
        return TritonSwiGlu(self._launch, gate, up, activation)

    def head_matrices(self, weights: Tensor) -> TritonHeadMatrices:
        return TritonHeadMatrices(self._launch, weights)

    def experts(
        self,
        weights: Iterable[ExpertWeights],
        first: int = 0,
        total: int = 0,
        activation: Activation = SILU,
    ) -> TritonExperts:
        return TritonExperts(self._launch, weights, first, total, activation)

    def lora(self, adapters: Sequence[Sequence[LoraPart]]) -> TritonLora:
        return TritonLora(self._launch, adapters)

    def kv_cache(self, shape: AttentionShape, page_count: int) -> TritonKvCache:
        return TritonKvCache(self._launch, shape, page_count)

    def latent_cache(self, shape: LatentShape, page_count: int) -> TritonLatentCache:
        return TritonLatentCache(self._launch, shape, page_count)

    def indexer_cache(self, shape: IndexerShape, page_count: int) -> TritonIndexerCache:
        return TritonIndexerCache(self._launch, shape, page_count)

    def recurrent_cache(
        self, shape: RecurrentShape, page_count: int, slot_count: int
    ) -> TritonRecurrentCache:
        return TritonRecurrentCache(self._launch, shape, page_count, slot_count)

    def add_rms_norm(
        self,
        out: Rows,
        residual: Rows,
        delta: Rows | None,
        weight: Tensor,
        eps: float,
        delta_scale: float = 1,
        sum_scale: float = 1,
    ) -> None:
        add_rms_norm(self._launch, out, residual, delta, weight, eps, delta_scale, sum_scale)

    def norm_heads(self, x: Rows, weights: Tensor, eps: float) -> None:
        norm_heads(self._launch, x, weights, eps)

    def sum_squares(self, out: Rows, x: Rows, scale: float) -> None:
        sum_squares(self._launch, out, x, scale)

    def norm_rows(self, x: Rows, mean_squares: Rows, weight: Tensor, eps: float) -> None:
        norm_rows(self._launch, x, mean_squares, weight, eps)

    def gate(self, x: Rows, gates: Rows, function: GateFunction) -> None:
        gate(self._launch, x, gates, function)

    def soft_cap(self, logits: Rows, cap: float) -> None:
        soft_cap(self._launch, logits, cap)

    def route(
        self,
        topk: TopK,
        logits: Rows,
        bias: Tensor | None,
        routing: Routing,
        scales: Tensor | None = None,
    ) -> None:
        route(self._launch, topk, logits, bias, routing, scales)

    def gather_rows(self, out: Rows, x: Rows, indices: Tensor) -> None:
        take_rows(self._launch, out, x.values, indices)

    def interleave(self, call: Callable[..., None], *rows: Rows) -> None:
        tensors = [each.values[: self._launch.bound(each)] for each in rows]
        self._launch.device.call(partial(call, *tensors))

    def graph_runner(self, batch: Batch, group_count: int = 1) -> CudaGraphRunner:
        return CudaGraphRunner(self._launch, batch, self._graph_sizes, group_count)
