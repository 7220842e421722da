"""What each part of the cache is worth on two traces. This is a benchmark:

    python -m tests.benchmarks.cache_hit_rate AGENT_SESSIONS.jsonl CONVERSATIONS.jsonl [WORD]

It runs `staffel bench`'s replay against four workers on the fake runner, in every arm whose line
has WORD.
"""

import asyncio
import json
import math
import sys
import tempfile
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from staffel_cli.bench.metrics import Objective, summarise
from staffel_cli.bench.replay import trace_scenario
from staffel_cli.bench.targets import open_target
from staffel_cli.bench.traces import read_trace
from staffel_engine.config.families import read_config
from staffel_engine.config.kv_groups import bounded_group, kv_groups
from staffel_engine.config.layout import Shard
from staffel_engine.kv.snapshots import BoundedGroup
from tests.support.checkpoints import SMOLLM2
from tests.support.mesh import Mesh
from tests.support.published import PUBLISHED

SHRINK = 32
WORKERS = 4
FILE_BYTES = 152  # of a fake block
AGENT_SECONDS, CHAT_SECONDS = (
    60,
    120,
)  # chats are mostly new tokens, which two cores must keep up with
RUNNER = {"step_seconds": 0.001, "token_seconds": 0.0001}


@dataclass(frozen=True)
class Layers:
    """A published model's bounded KV group, shrunk as the trace is."""

    group: BoundedGroup
    file_bytes: int

    @classmethod
    def of(cls, name):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(PUBLISHED[name]))
            config = read_config(Path(folder))
        real, (full, bounded) = bounded_group(config), kv_groups(Shard(config))
        depth, interval = -(-real.depth // SHRINK), -(-real.interval // SHRINK)
        blocks_a_snapshot = real.depth * bounded.block_bytes / full.block_bytes / SHRINK
        file_bytes = round(FILE_BYTES * blocks_a_snapshot / depth)
        return cls(BoundedGroup(depth, real.is_recurrent, interval), file_bytes)

    @property
    def runner_options(self):
        return {"bounded": astuple(self.group), "snapshot_bytes": self.file_bytes - FILE_BYTES}


@dataclass(frozen=True)
class Arm:
    """Sizes are shares of the working set, which is every distinct block of the trace."""

    name: str
    policy: str = ""  # see `tests.fakes.command`
    header: bool = True
    pools: float = 1 / 4
    memory: float = 0
    disk: float = 0
    layers: Layers | None = None
    max_sequences: int = 256


EVERYTHING = Arm("everything", memory=1 / 8, disk=2)
UNCACHED = Arm("no caching", "uncached", header=False, pools=4)
PLACEMENT = [
    Arm("random placement", "random"),
    Arm("affinity alone", "affinity"),
    Arm("affinity with the index"),
    EVERYTHING,
    replace(EVERYTHING, name="everything, no header", header=False),
]
EVICTION = [  # with the smallest pools that take the longest request
    Arm("eviction: plain LRU", "lru", pools=0, memory=1 / 25),
    Arm("eviction: by session", pools=0, memory=1 / 25),
]
# With so few sequences at once, their states and the snapshots together are smaller than the KV.
LAYERS = [
    replace(arm, name=f"layers of {model}, {arm.name}", max_sequences=12, layers=layers)
    for arm in (EVERYTHING, PLACEMENT[-1], Arm("pools alone"))
    for model, layers in [
        ("a plain model", None),
        *((name, Layers.of(name)) for name in ("Qwen3.5-35B-A3B", "gemma-4-26B-A4B")),
    ]
]


def working_set_tokens(requests):
    blocks = {(r.session, block, r.block_tokens) for r in requests for block in r.block_ids}
    return sum(tokens for *_, tokens in blocks) / SHRINK


def stretched(requests, seconds):
    return [replace(r, seconds=r.seconds * seconds / requests[-1].seconds) for r in requests]


async def replay(mesh, requests, header):
    target = open_target(f"grpc://{mesh.address}", None)
    await target.connect(None)
    outcome = await trace_scenario(requests, SHRINK, 1, header).run(target)
    await target.aclose()
    return summarise(outcome.calls, Objective(10, 1)) | outcome.figures


def snapshot_memory(mesh, layers):
    """Compare the bounded group's bytes with the full group's, in a pool and in the store."""
    worker, store = mesh.status("decode")[0], mesh.status("kv-transfer")[0]
    ratios = {
        "a pool": worker["total_state_blocks"]
        * layers.file_bytes
        / worker["total_blocks"]
        / FILE_BYTES
    }
    for tier in ("memory", "disk"):
        if count := store[f"{tier}_blocks"]:  # of two sizes, so their sum tells how many of each
            used = store[f"{tier}_used_bytes"]
            snapshots = (used - count * FILE_BYTES) / (layers.file_bytes - FILE_BYTES)
            ratios[tier] = snapshots * layers.file_bytes / ((count - snapshots) * FILE_BYTES)
    replayed = sum(worker["replayed_tokens"] for worker in mesh.status("decode"))
    shares = ", ".join(f"{ratio:.2f} in {place}" for place, ratio in ratios.items())
    return f"; {replayed} tokens replayed; snapshot bytes over KV bytes: {shares}"


def measure(requests, arm):
    tokens = working_set_tokens(requests)
    longest = max(math.ceil((r.input_length + r.output_length) / SHRINK) for r in requests) + 16
    pool_tokens = max(longest, int(tokens * arm.pools / WORKERS))
    flags = [
        f"--kv-cache-tokens={pool_tokens}",
        f"--max-num-seqs={arm.max_sequences}",
        f"--store-bytes={int(tokens * arm.memory / 16) * FILE_BYTES}",
        f"--disk-bytes={int(tokens * arm.disk / 16) * FILE_BYTES}",
        *("--streams-per-worker=256", "--first-token-seconds=600"),
        "--price=*=0.60,0.10,3.00",  # Kimi K2.5's, on Workers AI
    ]
    arguments, env = (SMOLLM2, "--prefill=0", f"--decode={WORKERS}"), {"FAKE_POLICY": arm.policy}
    runner = RUNNER | (arm.layers.runner_options if arm.layers else {})
    with (
        tempfile.TemporaryDirectory() as folder,
        Mesh.fake(Path(folder), *arguments, *flags, env=env, **runner) as mesh,
    ):
        figures = asyncio.run(replay(mesh, requests, arm.header))
        workers, bill = mesh.status("decode"), mesh.client.usage()
        memory = snapshot_memory(mesh, arm.layers) if arm.layers else ""
    assert not figures["failed"]

    def busiest(*names):
        loads = [sum(worker[name] for name in names) for worker in workers]
        return max(loads) * WORKERS / sum(loads)

    tokens = sum(line.input_tokens + line.output_tokens for line in bill)
    price = 1e6 * sum(float(line.cost_dollars) for line in bill) / tokens
    hit_rate, ideal = figures["hit_rate"], figures["ideal_hit_rate"]
    return (
        f"hit rate {hit_rate:.1%}, {hit_rate / ideal:.1%} of the ideal {ideal:.1%}; busiest worker "
        f"{busiest('requests'):.2f} by requests, "
        f"{busiest('computed_tokens', 'generated_tokens'):.2f} by tokens; "
        f"${price:.3f} for a million tokens; "
        f"p90 first token {figures['first_token_p90_ms']:.0f} ms ({flags[0]}){memory}"
    )


def main(agents_file, chats_file, word=""):
    agents = stretched(read_trace(Path(agents_file), max_pause_seconds=30), AGENT_SECONDS)
    chats = stretched(read_trace(Path(chats_file)), CHAT_SECONDS)
    both = sorted(stretched(agents, CHAT_SECONDS) + chats, key=lambda request: request.seconds)
    both = stretched(both, AGENT_SECONDS + CHAT_SECONDS)
    # The chats have no sessions, so the header and affinity change nothing for them.
    plan = [
        ("agents", agents, [UNCACHED, *PLACEMENT, *EVICTION, *LAYERS]),
        ("chats", chats, PLACEMENT[:-1]),
        ("both", both, EVICTION),
    ]
    for trace, requests, arms in plan:
        for arm in arms:
            if word in (label := f"{trace}, {arm.name}"):
                print(f"{label}: {measure(requests, arm)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
