"""The `staffel` command with the fake runner in place of the model. All else is real.

FAKE_RUNNER holds the runner's arguments as JSON, and FAKE_CARD fields of the card to misreport.
Among the first, "bounded" may give the fields of a `BoundedGroup`.
FAKE_POLICY switches off parts of the router's placement, for benchmarks: see `apply_policy`.
FAKE_KEEP_ALIVE shortens the seconds between a stream's keep-alives.
FAKE_MASK_SECONDS delays each call for grammar masks.
"""

import json
import os
import random
import sys
import time
import zlib
from dataclasses import replace as changed
from importlib import import_module
from types import SimpleNamespace

from staffel_cli.launcher import layout
from staffel_cli.main import main

COMMAND = [sys.executable, "-m", "tests.fakes.command"]
_LOADER = "staffel_services.worker.loading.loader"


def load_model(settings, generates=True):
    # Imported here, because only workers need them.
    from staffel_engine.config.families import read_config
    from staffel_engine.kv.snapshots import BoundedGroup
    from staffel_services.model_files import read_tokenizer_files
    from staffel_services.text.overrides import read_overrides
    from staffel_services.worker.loaded_model import LoadedModel
    from staffel_services.worker.loading.sizing import BoundedSizes, choose_capacity
    from tests.fakes.cued_runner import CuedRunner
    from tests.fakes.runner import FakeRunner

    config = read_config(settings.model_folder)
    options, bounded = json.loads(os.environ.get("FAKE_RUNNER", "{}")), None
    if group := options.pop("bounded", None):
        size = FakeRunner.block_bytes + options.get("snapshot_bytes", 0)
        bounded = BoundedSizes(BoundedGroup(*group), size, 0)
    sizes = config.context_tokens, 0, FakeRunner.block_bytes, 1 << 30
    capacity = choose_capacity(settings, *sizes, bounded=bounded)
    kind, mover = CuedRunner if "model_folder" in options else FakeRunner, None
    runner = kind(capacity, config.vocab_size, **options)
    if settings.kv_transport == "nixl":
        from staffel_engine.runner.nixl_mover import NixlMover, torch

        mover = NixlMover(runner.blocks[0], torch.device("cpu"))
    return LoadedModel(
        runner=runner,
        mover=mover,
        capacity=capacity,
        fingerprint=b"fake",
        numerics_id="fake",
        device_type="cpu",
        vocab_size=config.vocab_size,
        eos_token_ids=config.eos_token_ids,
        break_even_tokens=10**9,
        tokenizer_files=read_tokenizer_files(settings.model_folder) | read_overrides(settings),
        has_vision_tower=(settings.model_folder / "preprocessor_config.json").exists(),
        adapters={name: path.encode() for name, path in settings.lora.items()},
    )


def seed_of(pixels=(), adapter=0):
    """The seed that stands for the tiles' pixels and the adapter's number."""
    return zlib.crc32(b"".join(tile.tobytes() for tile in pixels), adapter)


def seeding(make_request):
    """The fake runner has no tower and no adapters, so they change its answer through its noise."""

    def request(*arguments):
        made = make_request(*arguments)
        if not (made.images or made.adapter) or not hasattr(made.goal, "sampling"):
            return made
        seed = seed_of([image.pixels() for image in made.images], made.adapter)
        sampling = changed(made.goal.sampling, temperature=1.0, seed=seed)
        return changed(made, goal=changed(made.goal, sampling=sampling))

    return request


def replace(owner, name, value):
    """Set an attribute that must exist, so that a rename in the source cannot go unnoticed."""
    getattr(owner, name)
    setattr(owner, name, value)


def apply_policy(policy):
    from staffel_services.router.generation import pipeline, prompts
    from staffel_services.router.routing import placement, prefix_lookup

    async def plan_without_session(model, prompt, *rest):
        prompt.session = b""
        return await plan_route(model, prompt, *rest)

    if policy == "uncached":
        replace(prompts, "cache_scope", lambda *_: random.randbytes(32))
    if policy in ("random", "affinity"):
        replace(prefix_lookup.PrefixLookup, "_index", lambda *_: None)
    if policy == "random":
        replace(placement, "choose", lambda workers, *_: random.choice(workers))
    if policy == "affinity":
        placement.choose = lambda workers, _, __, affinity: (
            placement._preferred_worker(workers, affinity) if affinity else random.choice(workers)
        )
    if policy == "lru":
        plan_route, pipeline.plan_route = pipeline.plan_route, plan_without_session


def misreport(make_card):
    def card(*arguments):
        made = make_card(*arguments)
        for name, value in json.loads(os.environ.get("FAKE_CARD", "{}")).items():
            setattr(made, name, value.encode() if name == "fingerprint" else value)
        return made

    return card


if __name__ == "__main__":
    replace(layout, "service_command", lambda role: [*COMMAND, role])
    if sys.argv[1] in ("prefill", "decode"):
        # The real loader imports torch. In a forked process, the service has imported it already.
        sys.modules.setdefault(_LOADER, SimpleNamespace(load_model=None))
        replace(import_module(f"staffel_services.{sys.argv[1]}.service"), "load_model", load_model)
        worker = import_module("staffel_services.worker.worker")
        worker.make_card = misreport(worker.make_card)
        worker.Request = seeding(worker.Request)
        if delay := float(os.environ.get("FAKE_MASK_SECONDS", 0)):
            threads = import_module("staffel_engine.mask_threads").MaskThreads
            run = threads._run
            threads._run = lambda self, call: time.sleep(delay) or run(self, call)
    if sys.argv[1] == "router":
        apply_policy(os.environ.get("FAKE_POLICY"))
        if seconds := os.environ.get("FAKE_KEEP_ALIVE"):
            streams = import_module("staffel_services.router.api.http.event_stream")
            replace(streams, "KEEP_ALIVE_SECONDS", float(seconds))
    main()
