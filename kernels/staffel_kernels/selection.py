"""Choosing a back end."""

import logging
from pathlib import Path
from typing import Literal

import torch

from staffel_kernels import cpu_library
from staffel_kernels.cpu import CpuKernels
from staffel_kernels.cpu.memory import WeightMemory
from staffel_kernels.cpu.packer import Products
from staffel_kernels.interface.kernels import Kernels
from staffel_kernels.reference import ReferenceKernels

logger = logging.getLogger(__name__)

_PRODUCTS: dict[str, Products] = {"cpu-int16": "int16", "cpu-bf16": "bf16"}


def select_kernels(
    backend: Literal["auto", "cpu", "cpu-int16", "cpu-bf16", "reference"],
    thread_count: int,
    busy_flags: memoryview | None = None,
    packed: bool | None = None,
    memory: WeightMemory | None = None,
) -> Kernels:
    """Make a CPU back end, and size torch's own thread pool to suit it.

    With `busy_flags`, one for each process, the threads are shared: see `CpuKernels.share_cores`.
    The reference takes a fixed share.

    Raises `LibraryNotBuiltError` if C is asked for by name and was not compiled, and ValueError if
    the processor cannot run the back end, or that cannot pack weights.
    """
    if backend == "auto" and not cpu_library.is_built():
        logger.warning(
            "The native CPU kernels were not built, so the model runs on the torch reference, "
            "which is slow and not bit-reproducible. %s",
            cpu_library.HOW_TO_BUILD,
        )
        backend = "reference"
    if backend == "reference":
        if packed:
            raise ValueError("the reference cannot take packed weights")
        torch.set_num_threads(max(1, thread_count // len(busy_flags or [0])))
        return ReferenceKernels()
    kernels = CpuKernels(thread_count, None, _PRODUCTS.get(backend, "float32"), packed, memory)
    if busy_flags:
        kernels.share_cores(busy_flags)
    # torch only fills small buffers here, and its idle threads would spin on the kernels' cores.
    torch.set_num_threads(1)
    return kernels


def cuda_kernels(
    index: int,
    deterministic: bool,
    packed: bool,
    tile_folder: Path,
    is_fp16: bool,
    is_sharded: bool,
) -> Kernels:
    """Make the GPU back end. Raises ImportError without Triton, which torch's CUDA builds have."""
    from staffel_kernels.cuda import TritonKernels
    from staffel_kernels.cuda.device import CudaDevice

    dtype = torch.float16 if is_fp16 else torch.bfloat16
    return TritonKernels(
        CudaDevice(index),
        deterministic,
        dtype,
        packed=packed,
        tile_folder=tile_folder,
        is_sharded=is_sharded,
    )
