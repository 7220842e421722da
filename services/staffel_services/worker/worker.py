"""Joins an engine to the mesh: serves its card, load and blocks, and routes its events."""

import asyncio
import itertools
import sys
import time
from array import array
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import asdict, replace
from operator import attrgetter

from google.protobuf.descriptor import FileDescriptor

from staffel.internal.v1 import cache_index_pb2_grpc
from staffel.internal.v1 import worker_pb2 as pb
from staffel.internal.v1 import worker_pb2_grpc as rpc
from staffel.net.credentials import Credentials
from staffel.net.rpc import ServerContext
from staffel.runtime.mailbox import Changes
from staffel.runtime.service import Condition, Service
from staffel.settings.schema import WorkerSettings
from staffel_engine.contracts.messages import (
    BlocksSaved,
    Event,
    Generate,
    Image,
    NextTokens,
    PrefillOnly,
    Request,
)
from staffel_engine.engine import Engine, Report
from staffel_engine.kv.block_hash import BLOCK_TOKENS, root_hash
from staffel_engine.kv.snapshots import FULL_GROUP
from staffel_engine.kv.tiers import Tier
from staffel_engine.scheduler.cost_model import StepCostModel
from staffel_engine.scheduler.model_drafter import ModelDrafter
from staffel_engine.scheduler.planner import Drafter
from staffel_engine.scheduler.speculation import NgramDrafter
from staffel_services.block_feed import BlockFeed
from staffel_services.worker.loaded_model import LoadedModel, make_card
from staffel_services.worker.pictures import PictureFiles
from staffel_services.worker.store.borrower import Borrower
from staffel_services.worker.store.client import StoreClient
from staffel_services.worker.store.link import StoreFinder
from staffel_services.worker.validation import UnservableRequest, check_request

_LOAD_GATHER_SECONDS = 0.1
HEARTBEAT_SECONDS = 1.0
# How long one thread may keep another waiting for the GIL. The default, 5 ms, is most of a step.
_SWITCH_SECONDS = 0.0005
# A change in these is reported at once, and any other with the next heartbeat.
_NEWSWORTHY = attrgetter("running_requests", "saving_requests", "queued_tokens")


class Worker(rpc.WorkerServiceServicer):
    """Runs an engine on a thread. The rest runs on the event loop, which gets its reports."""

    def __init__(
        self, model: LoadedModel, settings: WorkerSettings, credentials: Credentials
    ) -> None:
        self.card = make_card(model, settings)
        self._model = model
        self._stall_seconds = settings.stall_seconds
        self._cost_model = StepCostModel(
            settings.inter_token_seconds, model.break_even_tokens, bool(settings.core_board)
        )
        self.mover = model.mover
        self._borrower = Borrower(model.mover, model.layout, credentials) if model.mover else None
        self._store = StoreClient(
            StoreFinder(settings.endpoints, settings.node, credentials),
            model.runner,
            self._borrower,
        )
        self._loop = asyncio.get_running_loop()
        self.engine = Engine(
            model.runner,
            model.capacity,
            self._cost_model,
            self._store,
            _drafter(model, self._cost_model, settings.draft_tokens),
            self._post,
            model.on_busy,
            model.after_decodes,
        )
        self._feed = BlockFeed(self.card.incarnation, settings.node, [Tier.POOL])
        self._pictures = PictureFiles()
        self._request_ids = itertools.count()
        self._listeners: dict[int, Callable[[Event], None]] = {}
        # Each gets every `NextTokens`, and picks out its own requests.
        self.column_listeners: set[Callable[[NextTokens], None]] = set()
        self._report = Report()
        self._background_count = 0
        self._inter_token_target = settings.inter_token_seconds
        self.is_draining = False
        self._load_changes = Changes()
        self._gpu_use: dict[str, int] = {}

    @property
    def is_stalled(self) -> bool:
        return self.engine.step_seconds > self._stall_seconds

    async def serve(self, service: Service, contract: FileDescriptor) -> None:
        rpc.add_WorkerServiceServicer_to_server(self, service.server)
        cache_index_pb2_grpc.add_BlockHolderServiceServicer_to_server(self._feed, service.server)
        sys.setswitchinterval(_SWITCH_SECONDS)
        self.engine.warm_up()
        await service.serve(
            self,
            [contract, pb.DESCRIPTOR],
            self._run_engine(),
            self._watch_gpu(),
            drain=self._drain,
        )

    def submit(
        self,
        prompt: pb.Prompt,
        tokens: "array[int]",
        goal: Generate | PrefillOnly,
        trace_context: Mapping[str, str],
        listener: Callable[[Event], None],
    ) -> int:
        """Start a request and return its id, which the caller must later pass to `close`.

        It takes over `tokens`, which `read_tokens` has made of the prompt. Raises UnservableRequest
        if the request does not suit this worker's model or limits.
        """
        if isinstance(goal, Generate):
            del tokens[len(tokens) - len(goal.resumed) :]
        check_request(self.card, prompt.model, tokens, goal)
        adapter = self._adapter_number(prompt.adapter_fingerprint)
        if isinstance(goal, PrefillOnly):
            end = len(tokens) // BLOCK_TOKENS * BLOCK_TOKENS
            tokens.append(goal.next_token)  # the receiver's last, which the router has left out
            images = tuple(image for image in self._images(prompt, tokens) if image.start < end)
            goal = replace(goal, tail_tokens=len(tokens) - end, next_token=tokens[end])
            del tokens[end:]
        else:
            images = self._images(prompt, tokens)
        weights = self.card.fingerprint + prompt.adapter_fingerprint
        root = root_hash(weights, self.card.numerics_id, prompt.cache_scope)
        request_id = next(self._request_ids)
        self._background_count += prompt.is_background
        self._listeners[request_id] = listener
        self.engine.submit(
            Request(
                request_id,
                root,
                tokens,
                goal,
                trace_context,
                prompt.session,
                prompt.is_background,
                prompt.tenant,
                prompt.priority,
                images,
                adapter,
            )
        )
        return request_id

    def announce(self, ready: BlocksSaved, node: str, lender: str) -> None:
        """Pass on that the prefill worker at the address `lender` has saved more blocks."""
        # On one host, shared memory is the quickest way between processors' pages.
        is_near = node == self.card.node and self.card.device_type == "cpu"
        if self._borrower and lender and not is_near:
            self._borrower.note(ready.request_id, lender)
        self.engine.announce(ready, node)

    def close(self, request_id: int) -> None:
        """Stop listening to a request, and cancel it if it is still running."""
        del self._listeners[request_id]
        if self._borrower:
            self._borrower.forget(request_id)
        self.engine.cancel(request_id)

    def condition(self) -> Condition:
        counts = {
            "running_requests": self._report.running_requests,
            "background_requests": self._report.background_requests,
            "pinned_blocks": self._report.pinned_blocks,
            "cached_blocks": self._feed.block_count,
            "total_blocks": self._model.capacity.page_count,
            "pinned_state_blocks": self._report.pinned_state_blocks,
            "total_state_blocks": self._model.capacity.bounded_page_count,
            "weight_bytes": self._model.weight_bytes,
            **asdict(self._report.totals),
            **({"nixl_tokens": self._store.nixl_blocks * BLOCK_TOKENS} if self.mover else {}),
            **self._gpu_use,
        }
        warnings = [self._store.fault] if self._store.fault else []
        return Condition(not self.is_stalled, self.card.model, counts, warnings, self.is_stalled)

    async def WatchCard(
        self, request: pb.WatchCardRequest, context: ServerContext
    ) -> AsyncIterator[pb.WatchCardResponse]:
        yield pb.WatchCardResponse(card=self.card)
        await asyncio.Event().wait()

    async def GetTokenizer(
        self, request: pb.GetTokenizerRequest, context: ServerContext
    ) -> pb.GetTokenizerResponse:
        return pb.GetTokenizerResponse(files=self._model.tokenizer_files)

    async def WatchLoad(
        self, request: pb.WatchLoadRequest, context: ServerContext
    ) -> AsyncIterator[pb.WatchLoadResponse]:
        capacity = self._model.capacity
        since, busy_before = time.monotonic() - 1, self._report.busy_seconds
        async for _ in self._load_changes.watch(_LOAD_GATHER_SECONDS, HEARTBEAT_SECONDS):
            report, now = self._report, time.monotonic()
            busy_share = (report.busy_seconds - busy_before) / (now - since)
            since, busy_before = now, report.busy_seconds
            has_interactive = report.running_requests > report.background_requests
            load = pb.Load(
                running_requests=report.running_requests,
                background_requests=report.background_requests,
                waiting_requests=report.waiting_requests,
                saving_requests=report.saving_requests,
                queued_tokens=report.queued_tokens,
                pinned_blocks=report.pinned_blocks,
                inter_token_share=report.inter_token_seconds
                / self._inter_token_target
                * has_interactive,
                busy_percent=min(100, round(100 * busy_share)),
                draining=self.is_draining,
                model=self.card.model,
                interactive_work=report.interactive_work,
                background_work=report.background_work,
                background_count=self._background_count,
                min_inter_token_share=self._cost_model.min_inter_token_share,
                total_blocks=capacity.page_count,
                max_sequences=capacity.max_sequences,
                prompt_tokens_per_second=self._cost_model.tokens_per_second,
                spare_step_tokens=min(capacity.step_tokens, self._cost_model.spare_tokens(0)),
                stalled=self.is_stalled,
                gpu=pb.GpuUse(**self._gpu_use) if self._gpu_use else None,
                fetch_block_seconds=self._store.meters[FULL_GROUP].block_seconds(),
                tenants={name: pb.TenantLoad(**asdict(t)) for name, t in report.tenants.items()},
            )
            yield pb.WatchLoadResponse(incarnation=self.card.incarnation, load=load)

    async def EndSession(
        self, request: pb.EndSessionRequest, context: ServerContext
    ) -> pb.EndSessionResponse:
        self.engine.end_session(request.session)
        return pb.EndSessionResponse()

    async def HoldPictures(  # type: ignore[override]
        self, requests: AsyncIterator[pb.HoldPicturesRequest], context: ServerContext
    ) -> None:
        await self._pictures.hold(requests, context)

    async def _drain(self) -> None:
        """Announce the drain, and wait until no request is left.

        Routers hear of it within a heartbeat, and until then may still send work.
        """
        self.is_draining = True
        self._load_changes.notify()
        await asyncio.sleep(1.5 * HEARTBEAT_SECONDS)
        async for _ in self._load_changes.watch(_LOAD_GATHER_SECONDS, _LOAD_GATHER_SECONDS):
            if not self._listeners and not self._report.running_requests:
                return

    async def _run_engine(self) -> None:
        try:
            await asyncio.to_thread(self.engine.run)
        finally:
            self.engine.stop()

    async def _watch_gpu(self) -> None:
        while read := self._model.read_gpu:
            use = await asyncio.to_thread(read)  # NVML can take its time
            self._gpu_use = asdict(use) if use else {}
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _post(self, report: Report) -> None:
        self._loop.call_soon_threadsafe(self._take, report)

    def _take(self, report: Report) -> None:
        before, self._report = self._report, report
        if _NEWSWORTHY(before) != _NEWSWORTHY(report):
            self._load_changes.notify()
        self._feed.update(Tier.POOL, report.block_changes)
        for event in report.events:
            if isinstance(event, NextTokens):
                for take_columns in self.column_listeners:
                    take_columns(event)
            elif listener := self._listeners.get(event.request_id):
                listener(event)

    def _adapter_number(self, fingerprint: bytes) -> int:
        fingerprints = [b"", *self._model.adapters.values()]
        if fingerprint not in fingerprints:
            raise UnservableRequest("this worker lacks the adapter")
        return fingerprints.index(fingerprint)

    def _images(self, prompt: pb.Prompt, tokens: "array[int]") -> tuple[Image, ...]:
        if not prompt.pictures:
            return ()
        try:
            return tuple(
                self._pictures.images(prompt.pictures, self._model.image_processor, tokens)
            )
        except ValueError as error:
            raise UnservableRequest(str(error)) from None


def _drafter(model: LoadedModel, cost_model: StepCostModel, max_tokens: int) -> Drafter | None:
    ngrams = NgramDrafter(cost_model, max_tokens) if max_tokens else None
    if not (ngrams and model.draft_cost):
        return ngrams
    return ModelDrafter(model.capacity, cost_model, model.draft_cost, max_tokens, ngrams)
