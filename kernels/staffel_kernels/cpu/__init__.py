"""The kernels in C, threaded and vectorised. The sources are in native/, and these modules wrap
them.

They are batch invariant, because every sum has a fixed order: a row's bits do not depend on the
batch around it, on how its sequence was chunked, on where its pages are, on the thread count or on
the instruction set.

Shapes and types are checked when a call is made or recorded; counts and indices when it runs.
Either check raises `ValueError`.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from staffel_kernels.cpu.arguments import (
    FUNCTION_NUMBERS,
    NO_ROWS,
    checked,
    indices_field,
    rows_field,
)
from staffel_kernels.cpu.attention import CpuKvCache, CpuLatentCache
from staffel_kernels.cpu.experts import CpuExperts, route
from staffel_kernels.cpu.indexer import CpuIndexerCache
from staffel_kernels.cpu.launcher import Launcher
from staffel_kernels.cpu.library import has_bf16_dot, instruction_sets
from staffel_kernels.cpu.lora import CpuLora
from staffel_kernels.cpu.matrices import CpuHeadMatrices, CpuMatrix, CpuSwiGlu
from staffel_kernels.cpu.memory import WeightArena, WeightMemory
from staffel_kernels.cpu.packer import Packer, Products
from staffel_kernels.cpu.recurrent import CpuRecurrentCache
from staffel_kernels.cpu.sampling import sample
from staffel_kernels.cpu.vision import CpuVisionKernels
from staffel_kernels.interface.batch import Batch, Rows, for_groups
from staffel_kernels.interface.host_graph_runner import HostGraphRunner
from staffel_kernels.interface.quantised import Weight
from staffel_kernels.interface.sampling import Sampled, SamplingMetadata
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

__all__ = ["CpuKernels", "has_bf16_dot", "instruction_sets"]

# A change to the bits of any result needs a new id.
_NUMERICS_IDS = {"float32": "cpu-1", "int16": "cpu-int16-1", "bf16": "cpu-bf16-1"}


class CpuKernels:
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(
        self,
        thread_count: int,
        instruction_set: str | None = None,
        products: Products = "float32",
        packed: bool | None = None,
        memory: WeightMemory | None = None,
    ) -> None:
        """`instruction_set` is one of `instruction_sets()`, by default the fastest.

        `products` is what matmuls with bf16 weights multiply in. Each has its own numerics, and
        all are batch invariant. "float32" rounds nothing.

        `packed` keeps bf16 weights in 12 bits, and changes no result. By default it is on where it
        is known to be faster.
        """
        self._launcher = Launcher(instruction_set)
        if products == "bf16" and not (self.instruction_set == "avx512" and has_bf16_dot()):
            raise ValueError("bf16 products need a processor with AVX512-BF16")
        if products == "bf16" and packed:
            raise ValueError("bf16 products cannot take packed weights")
        if packed is None:
            packed = products != "bf16" and self.instruction_set != "portable"
        self.packs_weights = packed
        self.numerics_id = _NUMERICS_IDS[products]
        self._packer = Packer(self._launcher, products, packed, memory or WeightArena())
        self.vision = CpuVisionKernels(self._launcher)
        self.set_thread_count(thread_count)

    @property
    def instruction_set(self) -> str:
        return self._launcher.instruction_set

    @property
    def weight_bytes(self) -> int:
        return self._packer.weight_bytes

    def set_thread_count(self, thread_count: int) -> None:
        """Resize the thread pool, from any thread. It never waits, and affects running steps."""
        self._launcher.set_thread_count(thread_count)

    @property
    def thread_count(self) -> int:
        """How many threads the next kernel would run on."""
        return self._launcher.thread_count

    def share_cores(self, busy_flags: memoryview) -> None:
        """Divide the thread count by how many of these int32 flags are set. Call it first."""
        self._launcher.share_cores(busy_flags)

    def matrix(self, weight: Weight, bias: Tensor | None = None) -> CpuMatrix:
        return CpuMatrix(self._packer, weight, bias)

    def swiglu(self, gate: Weight, up: Weight, activation: Activation = SILU) -> CpuSwiGlu:
        return CpuSwiGlu(self._packer, gate, up, activation)

    def head_matrices(self, weights: Tensor) -> CpuHeadMatrices:
        return CpuHeadMatrices(self._packer, weights)

    def experts(
        self,
        weights: Iterable[ExpertWeights],
        first: int = 0,
        total: int = 0,
        activation: Activation = SILU,
    ) -> CpuExperts:
        return CpuExperts(self._packer, weights, first, activation)

    def lora(self, adapters: Sequence[Sequence[LoraPart]]) -> CpuLora:
        return CpuLora(self._packer, adapters)

    def latent_cache(self, shape: LatentShape, page_count: int) -> CpuLatentCache:
        return CpuLatentCache(self._launcher, shape, page_count)

    def kv_cache(self, shape: AttentionShape, page_count: int) -> CpuKvCache:
        return CpuKvCache(self._launcher, shape, page_count)

    def indexer_cache(self, shape: IndexerShape, page_count: int) -> CpuIndexerCache:
        return CpuIndexerCache(self._launcher, shape, page_count)

    def recurrent_cache(
        self, shape: RecurrentShape, page_count: int, slot_count: int
    ) -> CpuRecurrentCache:
        return CpuRecurrentCache(self._launcher, shape, page_count, slot_count)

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
        width = out.values.shape[-1]
        self._launcher.launch(
            "add_rms_norm",
            out=rows_field("out", out, width),
            residual=rows_field("residual", residual, width),
            delta=NO_ROWS if delta is None else rows_field("delta", delta, width),
            weight=checked("weight", weight, torch.float32, width),
            eps=float(eps),
            delta_scale=float(delta_scale),
            sum_scale=float(sum_scale),
        )

    def norm_heads(self, x: Rows, weights: Tensor, eps: float) -> None:
        head_count, size = checked("weights", weights, torch.float32, None, None).shape
        self._launcher.launch(
            "norm_heads",
            x=rows_field("x", x, max(x.values.shape[-1], weights.numel())),
            weights=weights,
            head_count=head_count,
            size=size,
            eps=float(eps),
        )

    def sum_squares(self, out: Rows, x: Rows, scale: float) -> None:
        self._launcher.launch(
            "sum_squares",
            out=rows_field("out", out, 1),
            x=rows_field("x", x, x.values.shape[-1]),
            scale=float(scale),
        )

    def norm_rows(self, x: Rows, mean_squares: Rows, weight: Tensor, eps: float) -> None:
        width = x.values.shape[-1]
        self._launcher.launch(
            "norm_rows",
            x=rows_field("x", x, width),
            mean_squares=rows_field("mean_squares", mean_squares, 1),
            weight=checked("weight", weight, torch.float32, width),
            eps=float(eps),
        )

    def gate(self, x: Rows, gates: Rows, function: GateFunction) -> None:
        width = x.values.shape[-1]
        self._launcher.launch(
            "gate",
            x=rows_field("x", x, width),
            gates=rows_field("gates", gates, 1 if gates.values.shape[-1] == 1 else width),
            function=FUNCTION_NUMBERS[function],
        )

    def soft_cap(self, logits: Rows, cap: float) -> None:
        field = rows_field("logits", logits, logits.values.shape[-1])
        self._launcher.launch("soft_cap", logits=field, cap=float(cap))

    def route(
        self,
        topk: TopK,
        logits: Rows,
        bias: Tensor | None,
        routing: Routing,
        scales: Tensor | None = None,
    ) -> None:
        route(self._launcher, topk, logits, bias, routing, scales)

    def gather_rows(self, out: Rows, x: Rows, indices: Tensor) -> None:
        width = out.values.shape[-1]
        self._launcher.launch(
            "gather_rows",
            out=rows_field("out", out, width),
            x=rows_field("x", x, width),
            indices=indices_field("indices", indices),
        )

    def interleave(self, call: Callable[..., None], *rows: Rows) -> None:
        self._launcher.interleave(lambda: call(*map(Rows.live, rows)))

    def graph_runner(self, batch: Batch, group_count: int = 1) -> HostGraphRunner:
        return HostGraphRunner(for_groups(batch, group_count), self.capture, self.sample)

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        """Record the kernels and interleaved calls of `forward`, and return their replay.

        None of them runs until the replay is called.
        """
        return self._launcher.capture(forward)

    def sample(
        self, logits: Tensor, sampling_metadata: Sequence[SamplingMetadata]
    ) -> list[Sampled]:
        return sample(self._launcher, logits, sampling_metadata)
