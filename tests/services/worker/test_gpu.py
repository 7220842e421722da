"""How a worker takes a GPU, with torch's and NVML's answers made up."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pynvml
import pytest
import torch

from staffel.errors import StartupError
from staffel.internal.v1.worker_pb2 import WatchLoadRequest
from staffel.net.credentials import Credentials
from staffel.settings.schema import MeshSettings, WorkerSettings
from staffel_cli.launcher.layout import _workers
from staffel_engine.contracts.step import Capacity
from staffel_services.worker.loaded_model import GpuUse, LoadedModel
from staffel_services.worker.loading.gpu import Gpu, GpuMeter, choose_gpu
from staffel_services.worker.loading.sizing import GPU_DEFAULTS, choose_capacity
from staffel_services.worker.worker import Worker
from tests.fakes.runner import FakeRunner

GIB = 1 << 30


def settings(**given):
    return WorkerSettings(**{"model": "m", "listen": "127.0.0.1:1", "endpoints": "none"} | given)


@pytest.fixture
def three_gpus(monkeypatch):
    for name, answer in {
        "is_available": True,
        "device_count": 3,
        "get_device_capability": (9, 0),
        "get_device_name": "card",
        "get_device_properties": SimpleNamespace(uuid="abc"),
        "mem_get_info": (50 * GIB, 80 * GIB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def test_without_a_gpu_auto_takes_the_cpu_and_cuda_is_refused():
    assert choose_gpu(settings(), 1) is None
    with pytest.raises(StartupError, match="finds no GPU"):
        choose_gpu(settings(backend="cuda"), 1)


@pytest.mark.usefixtures("three_gpus")
def test_the_ranks_of_a_mesh_take_the_gpus_in_turn(tmp_path, monkeypatch):
    gpus = []
    for _, options in _workers(MeshSettings(tp=2, prefill=1), {"m": tmp_path}, tmp_path):
        for rank in "01":
            monkeypatch.setenv("LOCAL_RANK", rank)
            gpus.append(choose_gpu(settings(**options), 2))
    assert gpus == [Gpu(0, 2), Gpu(1, 1), Gpu(2, 1), Gpu(0, 2)]
    assert [gpu.memory_bytes() // GIB for gpu in gpus] == [40, 50, 50, 40]
    assert choose_gpu(settings(backend="cpu"), 1) is None
    with pytest.raises(StartupError, match=r"4 ranks .* there are 3"):
        choose_gpu(settings(), 4)


@pytest.mark.usefixtures("three_gpus")
def test_an_old_gpu_stops_a_worker(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(StartupError, match="older than Ampere; --backend cpu serves on the CPU"):
        choose_gpu(settings(), 1)
    assert choose_gpu(settings(backend="cpu"), 1) is None


@pytest.mark.parametrize(
    ("cuda", "cause"),
    [(None, "built without CUDA.*"), ("13.0", r"CUDA 13.0, says: .* too old \(found version 1\)")],
)
def test_a_gpu_that_torch_cannot_use_stops_a_worker(monkeypatch, cuda, cause):
    old_driver = "The NVIDIA driver on your system is too old (found version 1). Please update it."
    monkeypatch.setattr("staffel_services.worker.loading.gpu.visible_gpu_count", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(old_driver)))
    with pytest.raises(StartupError, match=f"{cause}; --backend cpu serves on the CPU"):
        choose_gpu(settings(), 1)
    assert choose_gpu(settings(backend="cpu"), 1) is None


def test_the_pool_takes_what_the_weights_and_the_reserve_leave():
    capacity = choose_capacity(settings(), 8192, 15 * GIB, GIB // 512, 50 * GIB, GPU_DEFAULTS)
    assert capacity == Capacity(32 * 512, 8192, 4096, 256)
    with pytest.raises(StartupError, match="too little GPU memory"):
        choose_capacity(settings(), 8192, 48 * GIB, GIB // 512, 50 * GIB, GPU_DEFAULTS)


@pytest.mark.usefixtures("three_gpus")
def test_a_failing_nvml_is_reported_once(monkeypatch, caplog):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    meter = GpuMeter(Gpu(0, 1))
    assert (meter(), meter(), len(caplog.messages)) == (None, None, 1)


@pytest.mark.usefixtures("three_gpus")
def test_the_load_that_the_monitor_watches_has_nvml_s_figures(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-abc": "handle"}.get)
    rates, memory = pynvml.c_nvmlUtilization_t(71, 9), pynvml.c_nvmlMemory_t(80 * GIB, 1, 9 * GIB)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", {"handle": rates}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", {"handle": memory}.get)
    capacity = Capacity(4, 64, 16, 4)
    model = LoadedModel(FakeRunner(capacity), capacity, b"", "", "cuda", 9, frozenset(), 9, {})

    async def first_reading():
        worker = Worker(
            replace(model, read_gpu=GpuMeter(Gpu(0, 1))), settings(), Credentials("token")
        )
        watching = asyncio.create_task(worker._watch_gpu())
        async for report in worker.WatchLoad(WatchLoadRequest(), None):
            if report.load.HasField("gpu"):
                watching.cancel()
                return GpuUse(**{field.name: v for field, v in report.load.gpu.ListFields()})
        return None

    assert asyncio.run(first_reading()) == GpuUse(71, 9 * GIB, 80 * GIB)
