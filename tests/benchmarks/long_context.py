"""How a request's costs grow to Kimi K2.5's full context. A benchmark, on a tiny real model:
`python -m tests.benchmarks.long_context`.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from threading import Event

import psutil
import requests

from tests.fakes.no_attention import COMMAND as NO_ATTENTION
from tests.support import kimi
from tests.support.families import build
from tests.support.mesh import COMMAND, Mesh, fresh_prompt

LENGTHS = (26_214, 262_144)
NEW_TOKENS = 8
CONFIG = kimi.TINY_TEXT | {
    "quantization_config": kimi.QUANTISATION,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
}


def memory_bytes(mesh):
    """What the processes have of their own, and the store's files."""
    launcher = psutil.Process(mesh.process.pid)
    infos = [process.memory_info() for process in (launcher, *launcher.children(recursive=True))]
    stored = sum(path.stat().st_blocks * 512 for path in mesh.store_folder.rglob("*"))
    return sum(info.rss - info.shared for info in infos) + stored


def worst_waits(mesh, done):
    """Of a health check, and between the tokens of short streams, their first included."""
    health, gaps = [], []
    while not done.wait(0.2):
        started = time.perf_counter()
        requests.get(f"{mesh.url}/health", timeout=30).raise_for_status()
        times = [time.perf_counter()]
        health.append(times[0] - started)
        for _ in mesh.client.complete([5, 6], max_tokens=16, ignore_eos=True):
            times.append(time.perf_counter())
        gaps += [later - earlier for earlier, later in pairwise(times)]
    return max(health, default=0), max(gaps, default=0)


def measure(mesh, length):
    prompt, done = fresh_prompt(length - NEW_TOKENS, length, vocab_size=300), Event()
    mesh.complete(prompt[-300:], 2)
    before = memory_bytes(mesh)
    with ThreadPoolExecutor(1) as thread, mesh.counting() as grown:
        waits, started = thread.submit(worst_waits, mesh, done), time.perf_counter()
        try:
            answer = mesh.complete(prompt, NEW_TOKENS, timeout=1800)
        finally:
            done.set()
        seconds = time.perf_counter() - started
    assert (len(answer.token_ids), grown["decode", "recomputed_tokens"]) == (NEW_TOKENS, 0)
    assert not answer.usage.cached_tokens
    health, gap = waits.result()
    print(
        f"  {length:,} tokens: {seconds:.2f} s, {(memory_bytes(mesh) - before) / 1e6:.0f} MB more; "
        f"meanwhile at worst {health * 1000:.0f} ms for /health, {gap * 1000:.0f} ms for a token"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        model = build(Path(name) / "model", CONFIG).folder
        for label, command in [("Without attention", NO_ATTENTION), ("Whole", COMMAND)]:
            print(f"{label}:")
            for length in LENGTHS:
                state = Path(tempfile.mkdtemp(dir=name))  # or it would find the last run's blocks
                with Mesh(state, model, command=command) as mesh:
                    measure(mesh, length)
