"""Loads a worker's model, or one rank's shard. Only this imports the engine's torch code."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from torch import OutOfMemoryError

from staffel.errors import StartupError
from staffel.runtime.model_source import fetch_model
from staffel.runtime.resources import free_memory, usable_cores
from staffel.settings.schema import WorkerSettings
from staffel_engine.checkpoint.adapters import Adapter, adapter_bytes
from staffel_engine.checkpoint.checkpoint import Checkpoint
from staffel_engine.checkpoint.fingerprint import fingerprint
from staffel_engine.config.draft import draft_bytes, relative_cost, small_model_page_count
from staffel_engine.config.errors import CheckpointError
from staffel_engine.config.footprint import PACKED_BYTES, break_even_tokens, footprint, rope_bytes
from staffel_engine.config.image_capacity import image_bytes, image_capacity
from staffel_engine.config.kv_groups import kv_groups
from staffel_engine.config.layout import Layout, Shard
from staffel_engine.config.model_config import DraftConfig
from staffel_engine.config.sampling_defaults import read_sampling_defaults
from staffel_engine.contracts.step import Capacity
from staffel_engine.contracts.store import Mover
from staffel_engine.kv.snapshots import FULL_GROUP
from staffel_engine.runner.model_runner import ModelRunner
from staffel_engine.runner.nixl_mover import MOVER_BYTES, NixlMover
from staffel_engine.runner.rank_group import RankGroup
from staffel_engine.runner.rank_movers import LeaderMover, serve_moves
from staffel_engine.runner.ranks import Leader, Rank
from staffel_kernels.cpu import CpuKernels
from staffel_kernels.cpu_library import LibraryNotBuiltError
from staffel_kernels.interface.kernels import Kernels
from staffel_kernels.reference import ReferenceKernels
from staffel_kernels.selection import cuda_kernels, select_kernels
from staffel_services.model_extras import check_transport, fetch_adapters, fetch_draft
from staffel_services.model_files import (
    check_layout,
    check_model,
    precision_of,
    read_tokenizer_files,
)
from staffel_services.text.overrides import read_overrides
from staffel_services.worker.loaded_model import LoadedModel
from staffel_services.worker.loading.agreement import min_capacity, require_same, together
from staffel_services.worker.loading.core_board import CoreBoard, CoreLender, yield_to_streams
from staffel_services.worker.loading.gpu import Gpu, GpuMeter, choose_gpu
from staffel_services.worker.loading.rank_process import exit_rank, ranks_on_this_host
from staffel_services.worker.loading.shared_weights import SharedWeights
from staffel_services.worker.loading.sizing import (
    CPU_DEFAULTS,
    bounded_sizes,
    choose_capacity,
    gpu_defaults,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Loaded:
    checkpoint: Checkpoint
    kernels: Kernels
    capacity: Capacity
    runner: ModelRunner
    board: CoreBoard | None
    rank: Rank | None  # if there are several
    gpu: Gpu | None
    adapters: dict[str, bytes]  # their fingerprints
    mover: Mover | None


def load_model(settings: WorkerSettings, generates: bool = True) -> LoadedModel:
    """Load the model on a worker's only rank, or on the leader of several."""
    loaded = _load(settings, generates)
    config, folder = loaded.checkpoint.config, loaded.checkpoint.folder
    with _as_startup_errors(settings):
        digest = fingerprint(folder, settings.state_dir / "digests", settings.quantize)
        defaults = read_sampling_defaults(folder) if settings.sampling_defaults == "model" else {}
        head_id = _head_id(config.draft, settings)
    layout = loaded.runner.shard.layout
    board = None if loaded.rank else loaded.board  # each of several ranks sets its own flag
    lender = None
    if board and isinstance(loaded.kernels, CpuKernels):
        if generates:
            lender = CoreLender(board, settings.inter_token_seconds)
        else:
            yield_to_streams()
    return LoadedModel(
        tokenizer_files=read_tokenizer_files(folder) | read_overrides(settings),
        runner=Leader(loaded.rank) if loaded.rank else loaded.runner,
        capacity=loaded.capacity,
        fingerprint=digest,
        numerics_id=loaded.kernels.numerics_id
        + "/kv-fp8" * config.is_kv_fp8
        + head_id
        + _layout_id(layout, settings),
        device_type=loaded.kernels.device.type,
        layout=str(layout) + " --mixed-layouts" * settings.mixed_layouts,
        vocab_size=config.vocab_size,
        eos_token_ids=config.eos_token_ids,
        sampling_defaults=defaults,
        has_vision_tower=bool(config.vision),
        break_even_tokens=break_even_tokens(config),
        adapters=loaded.adapters,
        mover=loaded.mover,
        draft_cost=relative_cost(config),
        weight_bytes=loaded.kernels.weight_bytes,
        on_busy=board.set_busy if board else lambda _: None,
        after_decodes=lender.after_step if lender else lambda _: None,
        read_gpu=GpuMeter(loaded.gpu) if loaded.gpu else None,
    )


def follow(settings: WorkerSettings, generates: bool) -> NoReturn:
    """Load the shard of a rank other than the leader, and serve the leader for ever."""
    rank = _load(settings, generates).rank
    assert rank
    rank.follow()


def _load(settings: WorkerSettings, generates: bool) -> _Loaded:
    check_transport(settings, bool(settings.mesh_tls_dir))
    precision = precision_of(settings)
    check = partial(check_model, precision=precision)
    folder = settings.model_folder or fetch_model(settings.source, check)
    with _as_startup_errors(settings):
        checkpoint = Checkpoint(folder, precision)
        adapters = {name: Adapter(name, own) for name, own in fetch_adapters(settings).items()}
        adapter_ids = {name: adapter.fingerprint() for name, adapter in adapters.items()}
    # A prefill worker needs only a head, whose keys and values are in the blocks.
    if (draft := fetch_draft(settings, folder, checkpoint.config)) and (generates or draft.is_head):
        checkpoint.config = replace(checkpoint.config, draft=draft)
    layout = check_layout(checkpoint.config, settings.layout)
    sharers = ranks_on_this_host() if layout.rank_count > 1 else 1
    board = CoreBoard(settings.core_board, not generates) if settings.core_board else None
    gpu = choose_gpu(settings, sharers)
    kernels = _kernels(settings, gpu, board, sharers, checkpoint)
    group = RankGroup(kernels.device, exit_rank) if layout.rank_count > 1 else None
    shard = Shard(checkpoint.config, layout, group.rank if group else 0)

    with together(group):
        if group:
            traits = {
                "layout": str(layout),
                "kernels": kernels.numerics_id,
                "precision": str(precision),
                "KV transport": settings.kv_transport,
                "revision": settings.revision,
                "draft model": settings.draft_model,
                "adapters": [each.hex() for each in adapter_ids.values()],
            }
            require_same(group, traits | {"config or tensors": checkpoint.structure_digest()})
        context_tokens, vision = checkpoint.config.context_tokens, checkpoint.config.vision
        longest = min(context_tokens, settings.max_model_len or context_tokens)
        value_bytes = _value_bytes(checkpoint, kernels, gpu)
        capacity = choose_capacity(
            settings,
            context_tokens,
            footprint(shard, value_bytes).held_bytes
            + draft_bytes(shard, value_bytes)
            + MOVER_BYTES * (settings.kv_transport == "nixl")
            + adapter_bytes([*adapters.values()], bool(gpu))
            + rope_bytes(checkpoint.config, longest)
            + image_bytes(shard, longest, kernels.dtype.itemsize),
            kv_groups(shard)[FULL_GROUP].block_bytes,
            gpu.memory_bytes() if gpu else (settings.memory_bytes or free_memory()) // sharers,
            gpu_defaults(gpu.total_bytes) if gpu else CPU_DEFAULTS,
            checkpoint.config.vocab_size,
            gathers_logits=shard.is_last_stage and len(shard.vocab) < checkpoint.config.vocab_size,
            bounded=bounded_sizes(shard),
            image_tokens=vision.max_tokens if vision and vision.is_bidirectional else 0,
        )
    capacity = replace(capacity, draft_page_count=small_model_page_count(checkpoint.config.draft))
    if group:
        capacity = min_capacity(group, capacity)
    capacity = replace(capacity, images=image_capacity(shard, capacity.context_tokens))
    with together(group), _as_startup_errors(settings):
        report = _progress_logger() if shard.rank == 0 else lambda _: None
        fixed_order = settings.deterministic or not gpu
        collectives = group.stage_collectives(layout, fixed_order) if group else None
        runner = ModelRunner(
            checkpoint, kernels, capacity, report, shard, collectives, [*adapters.values()]
        )
    with _as_startup_errors(settings):
        runner.prepare()
    log.info("loaded", extra={"rank": shard.rank, "weight_bytes": runner.weight_bytes})
    rank = Rank(group, runner, board.set_busy if board else lambda _: None) if group else None
    mover = _mover(runner, kernels, group) if settings.kv_transport == "nixl" else None
    return _Loaded(checkpoint, kernels, capacity, runner, board, rank, gpu, adapter_ids, mover)


def _mover(runner: ModelRunner, kernels: Kernels, group: RankGroup | None) -> Mover | None:
    """Start NIXL on this rank. Only the leader returns a mover."""
    with together(group):
        try:
            own = NixlMover(runner.blocks[FULL_GROUP], kernels.device)
        except Exception as error:  # NIXL's errors have no base class of their own
            raise StartupError(f"cannot start NIXL: {error}") from None
    if group and group.rank:
        serve_moves(group, own)
        return None
    return LeaderMover(group, own) if group else own


@contextmanager
def _as_startup_errors(settings: WorkerSettings) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise StartupError(str(error)) from None
    except OutOfMemoryError:
        raise StartupError(
            f"too little GPU memory to load {settings.model}; "
            "use a lower --kv-cache-tokens, --step-tokens or --max-num-seqs"
        ) from None
    except MemoryError:
        raise StartupError(f"too little memory to load {settings.model}") from None


def _value_bytes(checkpoint: Checkpoint, kernels: Kernels, gpu: Gpu | None) -> float:
    """The bytes that a weight takes once loaded. The reference uses float32, and a GPU 16 bits."""
    if kernels.packs_weights and (gpu or checkpoint.dtype == "BF16"):
        return PACKED_BYTES
    is_kept = not gpu and not isinstance(kernels, ReferenceKernels)
    return checkpoint.value_bytes if is_kept else kernels.dtype.itemsize


def _head_id(draft: DraftConfig | None, settings: WorkerSettings) -> str:
    """A draft head's part of the numerics id, since blocks hold its keys and values too."""
    if not (draft and draft.is_head):
        return ""
    return f"/{draft.kind}-{fingerprint(draft.folder, settings.state_dir / 'digests').hex()[:16]}"


def _layout_id(layout: Layout, settings: WorkerSettings) -> str:
    """The layout's part of the numerics id, and so of every block hash.

    Mixed layouts get an id of their own, so their blocks never reach a worker that did not opt in.
    """
    if settings.mixed_layouts:
        return "/mixed"
    return "" if layout == Layout() else f"/tp{layout.tp}-ep{layout.ep}-pp{layout.pp}"


def _kernels(
    settings: WorkerSettings,
    gpu: Gpu | None,
    board: CoreBoard | None,
    sharers: int,
    checkpoint: Checkpoint,
) -> Kernels:
    if settings.deterministic and settings.backend == "reference":
        raise StartupError("--deterministic rules out --backend reference")
    if settings.deterministic and settings.mixed_layouts:
        raise StartupError(
            "--deterministic rules out --mixed-layouts, whose bits depend on the path"
        )
    backend = settings.backend
    if backend == "auto" and (gpu or settings.deterministic):
        backend = "cuda" if gpu else "cpu"
    thread_count = settings.threads or usable_cores()
    packed = None if settings.weights == "auto" else settings.weights == "packed"
    # A new revision or form gets a file of its own, so that the old one can go with its workers.
    version = f"{checkpoint.folder} {backend} {packed} {settings.quantize}"
    memory = SharedWeights(settings.weights_dir, version) if settings.weights_dir else None
    try:
        if gpu:
            is_fp16 = checkpoint.dtype == "F16" and not checkpoint.config.overflows_fp16
            tiles = settings.state_dir / "tiles"
            return cuda_kernels(
                gpu.index,
                settings.deterministic,
                bool(packed),
                tiles,
                is_fp16,
                is_sharded=settings.layout[0] > 1,
            )
        assert backend != "cuda"
        if board:
            return select_kernels(backend, thread_count, board.flags, packed, memory)
        return select_kernels(backend, max(1, thread_count // sharers), None, packed, memory)
    except (LibraryNotBuiltError, ImportError, ValueError) as error:
        raise StartupError(f"cannot use --backend {backend}: {error}") from None


def _progress_logger() -> Callable[[float], None]:
    logged: set[float] = set()

    def report(fraction: float) -> None:
        if (rounded := int(fraction * 20) / 20) not in logged:
            logged.add(rounded)
            log.info("loading weights", extra={"loaded_fraction": rounded})

    report(0.0)
    return report
