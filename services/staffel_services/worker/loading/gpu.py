"""Which GPU a rank takes, how much of its memory, and what NVML says of it."""

import logging
import os
from dataclasses import dataclass

import pynvml
import torch

from staffel.errors import StartupError
from staffel.runtime.gpus import visible_gpu_count
from staffel.settings.schema import WorkerSettings
from staffel_services.worker.loaded_model import GpuUse

log = logging.getLogger(__name__)

_MIN_CAPABILITY = 8, 0  # for bf16 on tensor cores


@dataclass(frozen=True)
class Gpu:
    index: int
    rank_count: int  # that share it

    @property
    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.index)[1]

    def memory_bytes(self) -> int:
        """The free memory, capped at a fair share, since other ranks may not have taken theirs."""
        free, total = torch.cuda.mem_get_info(self.index)
        return min(free, total // self.rank_count)


def choose_gpu(settings: WorkerSettings, local_rank_count: int) -> Gpu | None:
    """Choose this rank's GPU, or return None for the CPU. A host's ranks take its GPUs in turn.

    Raises StartupError if the machine has a GPU that cannot be used, unless a CPU back end is set.
    """
    if settings.backend not in ("auto", "cuda"):
        return None
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpu_count:
        if visible_gpu_count():
            raise _unusable(_torch_fault())
        if settings.backend == "cuda":
            raise StartupError(f"cannot use --backend cuda: torch {torch.__version__} finds no GPU")
        return None
    if local_rank_count > gpu_count:
        raise StartupError(
            f"the worker has {local_rank_count} ranks on this host, and NCCL needs a GPU for each, "
            f"but there are {gpu_count}; --backend cpu runs without them"
        )
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if local_rank_count > 1 else 0
    index = (settings.ranks_before + local_rank) % gpu_count
    if torch.cuda.get_device_capability(index) < _MIN_CAPABILITY:
        raise _unusable(f"GPU {index}, a {torch.cuda.get_device_name(index)}, is older than Ampere")
    host_ranks = settings.ranks_before + local_rank_count + settings.ranks_after
    return Gpu(index, len(range(index, host_ranks, gpu_count)))


def _unusable(fault: str) -> StartupError:
    return StartupError(f"cannot use this machine's GPU: {fault}; --backend cpu serves on the CPU")


def _torch_fault() -> str:
    """Say why torch finds none of the GPUs that the driver reports."""
    name = f"torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{name} was built without CUDA, so install a build for CUDA"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # such as for a driver that is too old
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        return f"{name}, built for CUDA {torch.version.cuda}, says: {reason}"
    return f"{name} finds no GPU"


class GpuMeter:
    """Reads a GPU's use from NVML when called. If NVML fails it returns None, and warns once."""

    def __init__(self, gpu: Gpu) -> None:
        # NVML numbers its devices without regard to CUDA_VISIBLE_DEVICES.
        self._uuid = f"GPU-{torch.cuda.get_device_properties(gpu.index).uuid}"
        self._handle: object = None
        self._has_warned = False

    def __call__(self) -> GpuUse | None:
        try:
            if self._handle is None:
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            busy = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu
            memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        except pynvml.NVMLError as error:
            if not self._has_warned:
                log.warning("NVML gives no figures for %s: %s", self._uuid, error)
            self._has_warned = True
            return None
        return GpuUse(busy, memory.used, memory.total)
