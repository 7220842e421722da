"""Every call that needs a real GPU. The rest runs on any `Device`, such as an interpreter."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton.testing import do_bench

T = TypeVar("T")
Scaled = tuple[Tensor, Tensor]  # FP8 [rows, inputs], and float32 scales [groups of inputs, rows]
_PINNED_BYTES = 32 << 20


class Device(Hashable, Protocol):
    """A GPU's streams. Work is queued in order, and no call waits for it unless it says so."""

    @property
    def place(self) -> torch.device: ...

    @property
    def kind(self) -> str:
        """The architecture, such as sm90. Devices of one kind compute equal bits."""

    @property
    def name(self) -> str | None:
        """The model of the card, for which tiles are tuned, or None if it is not a real one."""

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a program can have."""

    @property
    def has_fp8(self) -> bool:
        """Whether its tensor cores multiply FP8, as they do from Ada and Hopper on."""

    @property
    def multiprocessor_count(self) -> int: ...

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None: ...

    def call(self, work: Callable[[], None]) -> None:
        """Queue work through torch."""

    def linear(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """out = x @ weight.T + bias. Without a bias, `out` may be float32 where `x` is not."""

    def scaled_linear(self, out: Tensor, x: Scaled, weight: Scaled, bias: Tensor | None) -> None:
        """The same in FP8. Raises RuntimeError or ValueError if it is not offered."""

    def can_attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> bool:
        """Whether `attend` takes heads of this type, number and size."""

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Dense attention on contiguous [tokens, heads, size]. A new shape is slow the first time.

        Returns such a tensor, and the log-sum-exps of the scores as float32 [heads, tokens].
        """

    def seconds(self, work: Callable[[], None]) -> float:
        """Run `work` several times on a cold L2 cache, and return its median time on the device."""

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Capture `work` as a CUDA graph, and return the function that replays it."""

    def upload(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy from the host into a contiguous `target`. `source` may change at once."""

    def upload_rows(self, target: Tensor, pieces: Sequence[NDArray[Any]]) -> None:
        """Upload the pieces' rows end to end, with one copy on the host."""

    def download(self, source: Tensor, convert: Callable[[Tensor], T]) -> Future[T]:
        """Queue a copy to the host, and return a future of `convert(copy)`. They end in order."""

    def fetch(self, source: Tensor) -> Tensor:
        """Copy a tensor to the host, and wait for it."""

    def compute_stream(self) -> AbstractContextManager[object]:
        """Direct this thread's work to the stream that runs the steps."""

    def pinned(self, *shape: int) -> Tensor:
        """Allocate uint8 in pinned host memory."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy between pinned memory and the device. Neither may change until it ends."""

    def on_copy_stream(self, work: Callable[[], None]) -> Callable[[], None]:
        """Direct what `work` queues to the copy stream, and return a function that waits for it."""


class CudaDevice:
    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        properties: Any = torch.cuda.get_device_properties(index)
        self.place = torch.device("cuda", index)
        self.kind = f"sm{properties.major}{properties.minor}"
        self.has_fp8: bool = (properties.major, properties.minor) >= (8, 9)
        self.multiprocessor_count: int = properties.multi_processor_count
        self.name: str = properties.name
        self.shared_bytes: int = properties.shared_memory_per_block_optin
        self._copy_stream = torch.cuda.Stream(index)
        self._graph_pool = torch.cuda.graph_pool_handle()
        # Never dropped: a graph that is freed spoils a capture, and the last one closes the pool.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._waiter = ThreadPoolExecutor(1, "gpu", torch.cuda.set_device, (index,))
        # torch keeps cuDNN's plans for each thread, and they are not built on the one that steps.
        # Like that one, this queues on the default stream.
        self._cudnn = ThreadPoolExecutor(1, "cudnn", torch.cuda.set_device, (index,))

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        kernel[grid](*arguments, **named)

    def call(self, work: Callable[[], None]) -> None:
        work()

    def linear(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if bias is not None:
            torch.addmm(bias, x, weight.T, out=out)
        elif out.dtype == x.dtype:
            torch.mm(x, weight.T, out=out)
        else:
            torch.mm(x, weight.T, out.dtype, out=out)

    def scaled_linear(self, out: Tensor, x: Scaled, weight: Scaled, bias: Tensor | None) -> None:
        torch._scaled_mm(x[0], weight[0].T, x[1].T, weight[1], bias, out_dtype=out.dtype, out=out)

    def can_attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> bool:
        query, key, value = map(_heads_first, (queries, keys, values))
        options = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, True)
        return torch.backends.cuda.can_use_cudnn_attention(options)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, sums, *_ = self._cudnn.submit(
            torch.ops.aten._scaled_dot_product_cudnn_attention,
            *map(_heads_first, (queries, keys, values)),
            attn_bias=None,
            compute_log_sumexp=True,
            is_causal=is_causal,
            scale=scale,
        ).result()
        return out[0].transpose(0, 1).contiguous(), sums.reshape(-1, len(queries)).contiguous()

    def seconds(self, work: Callable[[], None]) -> float:
        return float(do_bench(work, warmup=2, rep=10, return_mode="median")) / 1000

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # NCCL's watchdog calls CUDA from a thread of its own meanwhile.
        with torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def upload(self, target: Tensor, source: Tensor) -> None:
        # torch keeps pinned memory from reuse until the copy has ended, and never unpins it.
        size = _PINNED_BYTES // source.element_size()
        pieces = target.view(-1).split(size), source.reshape(-1).split(size)
        for part, piece in zip(*pieces, strict=True):
            part.copy_(piece.pin_memory(), non_blocking=True)

    def upload_rows(self, target: Tensor, pieces: Sequence[NDArray[Any]]) -> None:
        rows = torch.empty(target.shape, dtype=target.dtype, pin_memory=True)
        np.concatenate(pieces, out=rows.numpy())
        target.copy_(rows, non_blocking=True)

    def download(self, source: Tensor, convert: Callable[[Tensor], T]) -> Future[T]:
        copy = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        copy.copy_(source, non_blocking=True)
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(self.place))

        def wait() -> T:
            done.synchronize()
            return convert(copy)

        return self._waiter.submit(wait)

    def fetch(self, source: Tensor) -> Tensor:
        return torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source)

    def compute_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.place)

    def pinned(self, *shape: int) -> Tensor:
        with torch.cuda.device(self.place):
            return torch.empty(shape, dtype=torch.uint8, pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def on_copy_stream(self, work: Callable[[], None]) -> Callable[[], None]:
        with torch.cuda.device(self.place), torch.cuda.stream(self._copy_stream):
            work()
            done = torch.cuda.Event(blocking=True)
            done.record(self._copy_stream)
        return done.synchronize


def _heads_first(rows: Tensor) -> Tensor:
    return rows[None].transpose(1, 2)
