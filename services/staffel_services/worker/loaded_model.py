"""A model that is ready to serve, and the card that describes it to the routers."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

from staffel.internal.v1 import worker_pb2 as pb
from staffel.settings.schema import WorkerSettings
from staffel_engine.contracts.step import Capacity, Runner
from staffel_engine.contracts.store import Mover
from staffel_engine.kv.block_hash import BLOCK_TOKENS
from staffel_engine.kv.snapshots import FULL_GROUP
from staffel_services.images.processors import read_processor
from staffel_services.images.processors.processor import Processor


@dataclass(frozen=True)
class GpuUse:
    gpu_busy_percent: int
    gpu_used_bytes: int
    gpu_total_bytes: int


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    capacity: Capacity
    fingerprint: bytes
    numerics_id: str
    device_type: str  # "cpu" or "cuda"
    vocab_size: int
    eos_token_ids: frozenset[int]
    break_even_tokens: int  # see `StepCostModel`
    tokenizer_files: Mapping[str, bytes]
    layout: str = ""  # see `Card`
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    has_vision_tower: bool = False
    adapters: Mapping[str, bytes] = field(default_factory=dict)  # fingerprints, in order, by name
    draft_cost: float | None = None  # the draft model's size as a share of its own, if it has one
    mover: Mover | None = None
    weight_bytes: int = 0  # that the leading rank holds
    on_busy: Callable[[bool], None] = lambda _: None  # told whether the engine is computing
    after_decodes: Callable[[float], None] = lambda _: None  # see `Engine`
    read_gpu: Callable[[], GpuUse | None] | None = None

    @cached_property
    def image_processor(self) -> Processor:
        """Raises ValueError if the model takes no images."""
        if not self.has_vision_tower:
            raise ValueError("this worker has no vision tower")
        return read_processor(self.tokenizer_files)


def make_card(model: LoadedModel, settings: WorkerSettings) -> pb.Card:
    files = sorted(model.tokenizer_files.items())
    return pb.Card(
        incarnation=secrets.token_hex(8),
        model=settings.model,
        fingerprint=model.fingerprint,
        numerics_id=model.numerics_id,
        device_type=model.device_type,
        layout=model.layout,
        tokenizer_digest=sha256(
            b"".join(n.encode() + sha256(c).digest() for n, c in files)
        ).digest(),
        node=settings.node,
        block_tokens=BLOCK_TOKENS,
        block_bytes=model.runner.blocks[FULL_GROUP].block_bytes,
        snapshot_block_count=model.capacity.bounded.depth if model.capacity.bounded else 0,
        context_tokens=model.capacity.context_tokens,
        vocab_size=model.vocab_size,
        eos_token_ids=sorted(model.eos_token_ids),
        sampling_defaults=model.sampling_defaults,
        max_sequences=model.capacity.max_sequences,
        takes_token_bytes=True,
        has_vision_tower=model.has_vision_tower,
        adapters=model.adapters,
        commits=settings.commits,
    )
