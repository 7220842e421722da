"""Times steps of a published model's shape on a GPU, without a mesh, and says where the time goes.

`python -m tests.benchmarks.gpu_steps MODEL [STEP…] [--layers N] [--kernels]`. A step is
`SEQUENCESxTOKENS@CONTEXT`, so `32x1@8192` is 32 decodes that each see 8,192 earlier tokens. The
weights and the KV are random, and are made on the device.
"""

import argparse
import re
import statistics
import time
from array import array
from collections import Counter, deque
from dataclasses import dataclass
from itertools import count, islice, pairwise
from pathlib import Path
from unittest.mock import patch

import torch

from staffel_engine.config.kv_groups import bounded_group
from staffel_engine.config.quantisation import Precision
from staffel_engine.contracts.step import Capacity
from staffel_engine.kv.block_hash import BLOCK_TOKENS, blocks_for
from staffel_engine.kv.snapshots import BOUNDED_GROUP
from staffel_engine.runner.model_runner import ModelRunner
from staffel_kernels.cuda import TritonKernels
from staffel_kernels.cuda.device import CudaDevice
from staffel_kernels.cuda.graph_runner import GRAPH_SIZES
from staffel_kernels.cuda.launcher import Launcher
from staffel_kernels.interface.sampling import Sampling
from staffel_kernels.interface.step import Joined, SampleInput, StepInput
from tests.kernels.cuda.models import LLAMA_8B, RandomCheckpoint
from tests.support.published import PUBLISHED

MODELS = PUBLISHED | {"Llama-3.1-8B": LLAMA_8B}
MODELS["gpt-oss-120b"] = PUBLISHED["gpt-oss-120b"] | {
    "quantization_config": {"quant_method": "mxfp4"}
}
STEPS = ["1x1@512", "1x1@32768", "32x1@2048", "256x1@256", "1x512@8192", "1x4096@0"]
_STEP_TOKENS, _TIMED_STEPS, _PROFILED_STEPS = 4096, 12, 3


@dataclass(frozen=True)
class Shape:
    sequences: int
    tokens: int
    context: int

    @classmethod
    def parse(cls, text):
        return cls(*map(int, re.fullmatch(r"(\d+)x(\d+)@(\d+)", text).groups()))

    def __str__(self):
        return f"{self.sequences}x{self.tokens}@{self.context}"

    @property
    def pages(self):
        """Of each sequence."""
        return blocks_for(self.context + self.tokens)


def _is_mxfp4(name):
    return name.endswith(("_proj_blocks", "_proj_scales"))


class DeviceCheckpoint(RandomCheckpoint):
    def __init__(self, config, precision, place):
        super().__init__(config, precision=precision)
        self._place = place

    def __contains__(self, name):
        if name.endswith(".") or ("lm_head" in name and self.config.tied_head):
            return False
        return _is_mxfp4(name) or super().__contains__(name)

    def describe(self, name):
        return ("U8", (0,)) if _is_mxfp4(name) else super().describe(name)

    def read(self, name, spans):
        shape = [len(span) for span in spans]
        if _is_mxfp4(name):  # codes, or scales that are powers of two
            bounds = (0, 256) if name.endswith("_blocks") else (118, 121)
            return torch.randint(*bounds, shape, dtype=torch.uint8, device=self._place)
        place = self._place if len(shape) > 1 else "cpu"
        values = torch.empty(shape, dtype=torch.bfloat16, device=place)
        return values.normal_(1, 0.25) if "norm" in name else values.normal_(0, 0.02)


class DeviceWithWeights(CudaDevice):
    def upload(self, target, source):
        if source.is_cuda:
            target.view(-1).copy_(source.reshape(-1))
        else:
            super().upload(target, source)


def _noise(launch, *shape, dtype=None):
    """In place of `Launcher.empty`. A card multiplies zeros faster than it does real values."""
    tensor = torch.zeros(shape, dtype=dtype or launch.dtype, device=launch.device.place)
    if len(shape) > 4:  # pages
        return tensor.normal_() if tensor.is_floating_point() else tensor.random_(0x40)
    return tensor


def text_model(name, layer_count=None):
    config = {key: value for key, value in MODELS[name].items() if key != "vision_config"}
    text = dict(config.get("text_config", config))
    if layer_count:
        text["num_hidden_layers"] = layer_count
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layer_count]
    return config | {"text_config": text} if "text_config" in config else text


def load(checkpoint, shapes, device, **options):
    """Return a runner that is just large enough for these steps, and its capacity."""
    sequences, bounded = max(each.sequences for each in shapes), bounded_group(checkpoint.config)
    capacity = Capacity(
        max(each.sequences * each.pages for each in shapes),
        checkpoint.config.context_tokens,
        _STEP_TOKENS,
        sequences,
        bounded,
        bounded.min_pages(sequences, _STEP_TOKENS) if bounded else 0,
    )
    totals = [each.sequences * each.tokens for each in shapes]
    sizes = {min(s for s in GRAPH_SIZES if s >= n) for n in totals if n <= GRAPH_SIZES[-1]}
    with patch.object(Launcher, "empty", _noise):
        kernels = TritonKernels(device, graph_sizes=sorted(sizes), **options)
        runner = ModelRunner(checkpoint, kernels, capacity)
    runner.prepare()
    return runner, capacity


def make_steps(shape, capacity, sampling):
    """Return the step in which the sequences join, and one that can be repeated after it."""
    slots, bounded = range(shape.sequences), capacity.bounded
    first, later = StepInput([Joined(slot, sampling, shape.context) for slot in slots]), StepInput()
    pages, bounded_pages = count(), count()
    for slot in slots:
        first.set_pages(slot, 0, array("i", islice(pages, shape.pages)))
        if bounded:
            start = shape.context // BLOCK_TOKENS
            blocks = range(max(0, start - bounded.depth), shape.pages)
            if bounded.is_recurrent:  # the state before the chunk, and after its last whole block
                blocks = {start - 1, (shape.context + shape.tokens) // BLOCK_TOKENS - 1} - {-1}
            for block in blocks:
                page = next(bounded_pages) % capacity.bounded_page_count
                first.set_pages(slot, block, array("i", [page]), BOUNDED_GROUP)
        token_ids = array("i", range(slot * shape.tokens, (slot + 1) * shape.tokens))
        for step in (first, later):
            step.add_chunk(slot, shape.context, token_ids, sample_count=1)
    return first, later


def run(runner, steps):
    """Run steps as the engine does, with one queued behind the other. Return when each ended."""
    running, ends = deque(), []
    for step in steps:
        runner.forward(step)
        running.append(runner.sample(SampleInput()))
        running[-1].add_done_callback(lambda _: ends.append(time.perf_counter()))
        if len(running) > 1:
            running.popleft().result()
    running.popleft().result()
    return ends


def kernel_times(runner, step):
    """Return each kernel's launches and microseconds in a step, the most costly first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(runner, [step] * _PROFILED_STEPS)
    launches, times = Counter(), Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            launches[event.name] += 1 / _PROFILED_STEPS
            times[event.name] += event.device_time / _PROFILED_STEPS
    return [(name, launches[name], micros) for name, micros in times.most_common()]


def report(runner, capacity, shapes, has_kernels):
    for shape in shapes:
        first, later = make_steps(shape, capacity, Sampling(temperature=1, seed=0))
        ends = run(runner, [first, *[later] * _TIMED_STEPS])
        seconds = statistics.median(b - a for a, b in pairwise(ends[1:]))
        rate = shape.sequences * shape.tokens / seconds
        print(f"{shape!s:<14}{1000 * seconds:>9.3f} ms{rate:>10,.0f} tokens/s", flush=True)
        for name, launches, micros in kernel_times(runner, later) if has_kernels else ():
            print(f"    {name[:60]:<60}{launches:>6.0f}{micros:>10.1f} µs")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("steps", nargs="*", default=STEPS)
    parser.add_argument("--layers", type=int, help="only the first so many")
    parser.add_argument("--kernels", action="store_true", help="also each kernel's time")
    parser.add_argument("--quantize", choices=["fp8", "int4"], default="none")
    parser.add_argument("--kv-cache-dtype", choices=["fp8"], default="auto")
    parser.add_argument("--weights", choices=["packed"])
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--tiles", type=Path, default=Path(".tools/tiles"))
    given = parser.parse_args(arguments)
    shapes, device = [Shape.parse(each) for each in given.steps], DeviceWithWeights(0)
    precision = Precision(given.quantize, given.kv_cache_dtype)
    checkpoint = DeviceCheckpoint(text_model(given.model, given.layers), precision, device.place)
    options = {"deterministic": given.deterministic, "packed": bool(given.weights)}
    runner, capacity = load(checkpoint, shapes, device, tile_folder=given.tiles, **options)
    print(f"{given.model} on {device.name}", flush=True)
    report(runner, capacity, shapes, given.kernels)


if __name__ == "__main__":
    main()
