"""Compiles what real models launch, for GPUs that need not be here, and prints each result.

`python -m tests.kernels.cuda.compiling 90 [layers]`, without TRITON_INTERPRET. With `layers`, it
leaves out the whole models.
"""

import json
import re
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from staffel_engine.config.image_capacity import image_capacity
from staffel_engine.config.kv_groups import bounded_group
from staffel_engine.config.layout import Layout, Shard
from staffel_engine.config.model_config import DraftConfig
from staffel_engine.contracts.step import Capacity
from staffel_engine.runner.model_runner import ModelRunner
from staffel_kernels.cuda import TritonKernels, packing
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.shapes import MAX_LORA_RANK
from staffel_kernels.interface.weights import LoraPart
from tests.kernels.cuda import layers
from tests.kernels.cuda.models import KIMI_K25, LLAMA_8B, SEEING, RandomCheckpoint

# From the CUDA programming guide: the most that a thread block can have.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
UNPACKED_KIMI = {key: value for key, value in KIMI_K25.items() if key != "quantization_config"}
EXACT, PACKED = {"deterministic": True}, {"packed": True}
MODELS = {  # config, layout, tokens in a step, modes
    "llama": (LLAMA_8B, Layout(), 4096, ({}, PACKED)),
    "kimi": (KIMI_K25, Layout(tp=8, ep=8), 4096, ({}, EXACT)),
    "kimi in bf16": (UNPACKED_KIMI, Layout(tp=8, ep=8), 256, (PACKED,)),
    "qwen3.5": (SEEING["Qwen3.6-27B"], Layout(), 4096, ({},)),
    "gemma 3": (SEEING["gemma-3-27b"], Layout(), 4096, (EXACT,)),
}


class CompilingDevice:
    place = torch.device("meta")
    compute_stream = nullcontext

    def __init__(self, capability):
        self.kind, self.shared_bytes = f"sm{capability}", SHARED_BYTES[capability]
        self.has_fp8, self.compiled = capability >= 89, {}
        self.multiprocessor_count = 132
        target = GPUTarget("cuda", capability, 32)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: target,
                get_current_device=lambda: 0,
                get_current_stream=lambda device: 0,
            )
        )

    def launch(self, kernel, grid, *arguments, **named):
        assert max(grid[1:], default=1) < 1 << 16
        result = kernel.warmup(*arguments, grid=grid, **named)
        self.compiled[result.hash] = result

    def fetch(self, source):
        return torch.zeros(source.shape, dtype=source.dtype)

    def can_attend(self, queries, keys, values):
        return True

    def attend(self, queries, keys, values, is_causal, scale):
        count, heads, _ = queries.shape
        return values.new_empty(count, heads, values.shape[2]), keys.new_empty(heads, count).float()

    def pinned(self, *shape):
        return torch.empty(shape, dtype=torch.uint8)

    def on_copy_stream(self, work):
        work()
        return self.nothing

    def nothing(self, *arguments):
        pass

    call = linear = scaled_linear = record = upload = copy = nothing


def compile_models(device):
    packing._indices = lambda flags: flags.new_empty(1, dtype=torch.int64)  # they have no values
    for model, (config, layout, step_tokens, modes) in MODELS.items():
        checkpoint = RandomCheckpoint(config | {"num_hidden_layers": 2}, shapes_only=True)
        context, bounded = checkpoint.config.context_tokens, bounded_group(checkpoint.config)
        images = image_capacity(Shard(checkpoint.config, layout), context)
        capacity = Capacity(20_000, context, step_tokens, 1024, bounded, 64, images)
        for mode in modes:
            known = set(device.compiled)
            kernels = TritonKernels(device, graph_sizes=(1, 256), **mode)
            shard = Shard(checkpoint.config, layout)
            ModelRunner(checkpoint, kernels, capacity, shard=shard).prepare()
            for key in [key for key in device.compiled if key not in known]:
                yield {"model": model} | mode | _facts(device.compiled[key])


def compile_layers(device):
    known = set(device.compiled)
    for model in layers.launch_all(device):
        for key in [key for key in device.compiled if key not in known]:
            known.add(key)
            yield {"model": model} | _facts(device.compiled[key])


def compile_extras(device):
    """An MTP layer's steps, and LoRA adapters of a small and of the largest rank."""
    known, config = set(device.compiled), LLAMA_8B | {"num_hidden_layers": 2}
    checkpoint = RandomCheckpoint(config, shapes_only=True)
    head = replace(checkpoint.config, layers=checkpoint.config.layers[:1])
    checkpoint.config = replace(checkpoint.config, draft=DraftConfig("mtp", Path(), head))
    kernels = TritonKernels(device, graph_sizes=(1, 256))
    ModelRunner(checkpoint, kernels, Capacity(20_000, 4096, 4096, 1024)).prepare()
    count = torch.empty((), dtype=torch.int32, device="meta")
    x, out = (Rows(count.new_empty(256, n, dtype=kernels.dtype), count) for n in (14_336, 4096))
    for rank in (8, MAX_LORA_RANK):
        part = LoraPart(torch.zeros(rank, 14_336), torch.zeros(4096, rank), 2.0)
        kernels.lora([[part], []]).add(out, x, count.new_empty(256))
    for key in [key for key in device.compiled if key not in known]:
        yield {"model": "drafts and adapters"} | _facts(device.compiled[key])


def compile_all(capability, only_layers=False):
    device = CompilingDevice(capability)
    yield from compile_layers(device)
    if not only_layers:
        yield from compile_models(device)
        yield from compile_extras(device)


def _facts(kernel):
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:sync|mma_)", kernel.asm["ptx"]))),
        "multiplies_fp8": bool(re.search(r"mma.*e4m3\.e4m3", kernel.asm["ptx"])),
        "cubin_bytes": len(kernel.asm["cubin"]),
    }


if __name__ == "__main__":
    for facts in compile_all(int(sys.argv[1]), "layers" in sys.argv):
        print(json.dumps(facts), flush=True)
