"""The engine's loop: one thread handles commands, and plans, runs and applies steps.

A step is planned, its forward pass is started, and it samples once its grammar masks have come. On
a GPU those calls only queue work, so the next step is planned while this one runs.
"""

import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from queue import Empty, SimpleQueue

from staffel_engine.contracts.grammar import Masks
from staffel_engine.contracts.images import Patchify
from staffel_engine.contracts.messages import (
    BlocksSaved,
    Event,
    NextTokens,
    Request,
    TenantLoad,
    Totals,
)
from staffel_engine.contracts.step import Capacity, Runner
from staffel_engine.contracts.store import Fetch, Probe, Save, Store, StoreCall
from staffel_engine.fair_threads import FairThreads
from staffel_engine.kv.block_hash import BLOCK_TOKENS, blocks_for
from staffel_engine.mask_threads import MaskThreads
from staffel_engine.scheduler.arrivals import LONG_PROMPT_TOKENS, Arrivals, hash_prompt
from staffel_engine.scheduler.cost_model import StepCostModel, StepSize
from staffel_engine.scheduler.planner import Drafter
from staffel_engine.scheduler.scheduler import Scheduler
from staffel_engine.scheduler.step import Step
from staffel_kernels.interface.sampling import Sampling
from staffel_kernels.interface.step import Joined, SampleInput, StepInput, StepOutput

# Several, so that a slow disk or peer does not hold up the fetches from elsewhere.
_FETCH_THREADS, _TENANT_FETCH_THREADS = 8, 4
_IMAGE_THREADS, _TENANT_IMAGE_THREADS = 4, 2
# After its forward pass, a step waits for grammar masks for this share of the last step's time,
# within these bounds. Sequences whose masks are late sample in a later step.
_MASK_WAIT_SHARE = 0.25
_MIN_MASK_WAIT_SECONDS, _MAX_MASK_WAIT_SECONDS = 0.001, 0.025


@dataclass(frozen=True)
class Report:
    """The events since the last report, and the engine's current load."""

    events: list[Event | NextTokens] = field(default_factory=list)
    block_changes: dict[bytes, bool] = field(default_factory=dict)
    running_requests: int = 0
    background_requests: int = 0
    waiting_requests: int = 0
    saving_requests: int = 0
    queued_tokens: int = 0
    pinned_blocks: int = 0
    pinned_state_blocks: int = 0
    tenants: dict[str, TenantLoad] = field(default_factory=dict)
    busy_seconds: float = 0.0  # in all steps so far
    inter_token_seconds: float = 0.0  # moving average over steps with interactive decodes
    interactive_work: float = 0.0  # so far, in the cost model's unit
    background_work: float = 0.0
    totals: Totals = field(default_factory=Totals)


class Engine:
    """Drives a scheduler, a runner and a store.

    `run` is the engine's thread, which also makes the callbacks. Any thread may call the rest.
    """

    def __init__(
        self,
        runner: Runner,
        capacity: Capacity,
        cost_model: StepCostModel,
        store: Store,
        drafter: Drafter | None,
        on_report: Callable[[Report], None],
        on_busy: Callable[[bool], None],
        after_decodes: Callable[[float], None] = lambda _: None,
    ) -> None:
        """`after_decodes` gets a step's time before its tokens are reported, and may wait."""
        self._runner = runner
        self._capacity = capacity
        self._cost_model = cost_model
        self._store = store
        self._on_report = on_report
        self._on_busy = on_busy
        self._after_decodes = after_decodes
        self._scheduler = Scheduler(
            capacity, cost_model, drafter, runner.stage_count, runner.supports_overlap
        )
        self._max_steps = runner.stage_count + runner.supports_overlap
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._arrivals = Arrivals()
        self._fetcher = FairThreads("fetch", _FETCH_THREADS, _TENANT_FETCH_THREADS)
        self._saver = FairThreads("save", 1, 1)  # one thread, since saves must end in order
        self._masks = MaskThreads(lambda done: self._commands.put(partial(self._take_masks, done)))
        self._hasher = FairThreads("hash", 1, 1)
        self._image_threads = FairThreads("images", _IMAGE_THREADS, _TENANT_IMAGE_THREADS)
        self._unsampled: Step | None = None  # its forward pass has been started
        self._mask_deadline = inf
        self._step_starts: deque[float] = deque()  # of the steps in flight
        self._stopped = False
        self._busy_seconds = self._inter_token_seconds = self._last_step_seconds = 0.0
        self._interactive_work = self._background_work = 0.0

    @property
    def step_seconds(self) -> float:
        """How long the oldest step in flight has been running; 0 if there is none."""
        try:
            return time.monotonic() - self._step_starts[0]
        except IndexError:
            return 0.0

    def submit(self, request: Request) -> None:
        def line_up(hashed: Future[list[bytes]]) -> None:
            self._commands.put(lambda: self._arrivals.line_up(request, hashed.result()))

        self._commands.put(lambda: self._arrivals.add(request))
        if len(request.prompt) > LONG_PROMPT_TOKENS:
            hashed = self._hasher.submit(request.tenant, partial(hash_prompt, request))
            hashed.add_done_callback(line_up)
        else:
            self._commands.put(lambda: self._arrivals.line_up(request, []))

    def cancel(self, request_id: int) -> None:
        def cancel() -> None:
            self._arrivals.discard(request_id)
            self._scheduler.cancel(request_id)

        self._commands.put(cancel)

    def end_session(self, session: bytes) -> None:
        self._commands.put(lambda: self._scheduler.end_session(session))

    def announce(self, ready: BlocksSaved, node: str) -> None:
        self._commands.put(lambda: self._scheduler.announce(ready, node))

    def fail_handoff(self, request_id: int) -> None:
        self._commands.put(lambda: self._scheduler.fail_handoff(request_id))

    def pin(self, block_hashes: Sequence[bytes]) -> Future[list[int]]:
        """Hold the pages of the leading blocks that the pool has, until `unpin` gets them."""
        pages: Future[list[int]] = Future()
        self._commands.put(lambda: pages.set_result(self._scheduler.pool.share(block_hashes)))
        return pages

    def unpin(self, pages: Sequence[int]) -> None:
        self._commands.put(lambda: self._scheduler.pool.release(pages))

    def stop(self) -> None:
        self._stopped = True
        self._commands.put(lambda: None)

    def warm_up(self) -> None:
        """Run two steps on unused pages, to give the cost model measurements. Call before `run`."""
        capacity = self._capacity
        most = min(2 * BLOCK_TOKENS, capacity.step_tokens, capacity.context_tokens)
        for count in (most, 1):
            step = StepInput([Joined(0, Sampling(), count)])
            for group in range(len(capacity.page_counts)):
                step.set_pages(0, 0, array("i", range(blocks_for(count))), group)
            step.add_chunk(0, 0, array("i", [0] * count))
            started = time.monotonic()
            self._runner.forward(step)
            self._runner.sample(SampleInput()).result()
            self._cost_model.record(StepSize().add_chunk(0, count), time.monotonic() - started)

    def run(self) -> None:
        with self._fetcher, self._saver, self._hasher, self._image_threads, self._masks.threads:
            while not self._stopped:
                while not self._commands.empty():
                    self._commands.get()()
                if not (self._sample(self._unsampled) if self._unsampled else self._forward()):
                    self._wait()

    def _wait(self) -> None:
        seconds = self._mask_deadline - time.monotonic() if self._unsampled else inf
        try:
            command = self._commands.get(timeout=None if seconds == inf else max(0, seconds))
        except Empty:
            return
        command()

    def _forward(self) -> bool:
        """Plan a step and start its forward pass. False if there is nothing to do but wait."""
        scheduler = self._scheduler
        arrivals = self._arrivals.take()
        new_tokens = sum(len(request.prompt) for request, _ in arrivals)
        if scheduler.has_events and new_tokens + scheduler.waiting_tokens > LONG_PROMPT_TOKENS:
            self._report()  # so that no token waits while those prompts are admitted
        for request, block_hashes in arrivals:
            scheduler.add(request, block_hashes)
        step = scheduler.plan() if len(self._step_starts) < self._max_steps else None
        self._on_busy(bool(step))
        if step or scheduler.has_events or not self._step_starts:  # else a step's end brings one
            self._report()
        for call in scheduler.take_store_calls():  # after the tokens, which they would hold up
            self._call_store(call)
        for image_call in scheduler.take_image_calls():
            self._patchify(image_call)
        if not step:
            return bool(self._arrivals)
        self._step_starts.append(time.monotonic())
        self._unsampled, self._mask_deadline = step, inf
        self._draft(step)
        self._fill_masks()
        self._runner.forward(step.input)
        if scheduler.awaits_masks:
            self._runner.forward_end().add_done_callback(
                lambda _: self._commands.put(partial(self._limit_mask_wait, step))
            )
        return True

    def _draft(self, step: Step) -> None:
        for each in step.draft_passes:
            self._runner.forward(each)
        if step.awaited_drafts:
            drafts = self._runner.drafts([chunk.sequence.slot for chunk in step.awaited_drafts])
            if drafts.done():
                step.take_drafts(drafts.result())
            else:
                post = self._commands.put
                drafts.add_done_callback(lambda _: post(lambda: step.take_drafts(drafts.result())))

    def _sample(self, step: Step) -> bool:
        """Have the step sample, or return False while it waits for masks."""
        self._fill_masks()
        if self._scheduler.awaits_masks and time.monotonic() < self._mask_deadline:
            if self._scheduler.has_events:
                self._report()
            return False
        self._unsampled = None
        self._runner.sample(self._scheduler.take_sample_input()).add_done_callback(
            lambda done: self._commands.put(partial(self._finish, step, done, time.monotonic()))
        )
        return True

    def _fill_masks(self) -> None:
        for call in self._scheduler.take_mask_calls():
            self._masks.fill(call)

    def _take_masks(self, done: Future[Masks | None]) -> None:
        if masks := done.result():
            self._scheduler.apply_masks(masks)

    def _limit_mask_wait(self, step: Step) -> None:
        if step is self._unsampled:
            wait = min(_MASK_WAIT_SHARE * self._last_step_seconds, _MAX_MASK_WAIT_SECONDS)
            self._mask_deadline = time.monotonic() + max(wait, _MIN_MASK_WAIT_SECONDS)

    def _finish(self, step: Step, done: Future[StepOutput], ended: float) -> None:
        seconds, cost_model = ended - self._step_starts.popleft(), self._cost_model
        if not step.is_catching_up:
            cost_model.record(step.size, seconds)
        self._last_step_seconds = seconds
        self._busy_seconds += seconds / self._runner.stage_count
        self._interactive_work += (work := cost_model.work_of(step.interactive_size))
        self._background_work += cost_model.work_of(step.size) - work
        if step.has_interactive_decodes:
            self._inter_token_seconds += 0.2 * (seconds - self._inter_token_seconds)
            started = time.monotonic()
            self._after_decodes(seconds)
            self._busy_seconds += time.monotonic() - started  # or it would be given queued work
        if self._runner.supports_overlap and self._step_starts:  # the next step only starts now
            self._step_starts[0] = max(self._step_starts[0], ended)
        self._scheduler.apply(step, done.result(), seconds)

    def _report(self) -> None:
        scheduler = self._scheduler
        tenants = scheduler.tenant_loads()
        self._on_report(
            Report(
                events=scheduler.take_events(),
                block_changes=scheduler.take_block_changes(),
                running_requests=scheduler.request_count,
                background_requests=scheduler.background_count,
                waiting_requests=scheduler.waiting_count,
                saving_requests=scheduler.saving_count,
                busy_seconds=self._busy_seconds,
                inter_token_seconds=self._inter_token_seconds,
                interactive_work=self._interactive_work,
                background_work=self._background_work,
                queued_tokens=sum(load.queued_tokens for load in tenants.values()),
                tenants=tenants,
                pinned_blocks=scheduler.pool.pinned,
                pinned_state_blocks=scheduler.pinned_state_blocks,
                totals=replace(scheduler.totals),
            )
        )

    def _patchify(self, call: Patchify) -> None:
        apply, post = self._scheduler.apply_patches, self._commands.put
        self._image_threads.submit(call.tenant, call.run).add_done_callback(
            lambda done: post(lambda: apply(call, done.result()))
        )

    def _call_store(self, call: StoreCall) -> None:
        scheduler, post = self._scheduler, self._commands.put
        if isinstance(call, Fetch):
            self._fetcher.submit(call.tenant, partial(self._store.fetch, call)).add_done_callback(
                lambda done: post(lambda: scheduler.apply_fetch(call, done.result()))
            )
        elif isinstance(call, Probe):
            self._fetcher.submit(call.tenant, partial(self._store.probe, call)).add_done_callback(
                lambda done: post(lambda: scheduler.apply_probe(call, done.result()))
            )
        elif isinstance(call, Save):
            self._saver.submit(call.tenant, partial(self._store.save, call)).add_done_callback(
                lambda done: post(lambda: scheduler.apply_save(call, done.result()))
            )
        else:
            # The end of a session must follow its earlier touches, whichever tenant made them.
            tenants = self._saver.tenants if call.tenant is None else [call.tenant]
            for tenant in tenants or [""]:
                self._saver.submit(tenant, partial(self._store.touch, call))
