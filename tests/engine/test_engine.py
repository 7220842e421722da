"""The engine keeps a step in each pipeline stage, and goes on while a mask or a copy is slow."""

import threading
import time
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from staffel_engine.contracts.grammar import FillMasks
from staffel_engine.contracts.messages import BlocksSaved, Generate, PrefillOnly, Request, Tokens
from staffel_engine.contracts.step import Capacity
from staffel_engine.contracts.store import Fetched
from staffel_engine.engine import Engine
from staffel_engine.kv.block_hash import hash_blocks
from staffel_engine.scheduler.cost_model import StepCostModel
from staffel_services.decode.grammar_compiler import GrammarCompiler
from tests.engine.rig import GREEDY, NO_STORE, Rig, expected, prompt_of, single_events
from tests.fakes.runner import FakeRunner

CAPACITY = Capacity(page_count=64, context_tokens=512, step_tokens=32, max_sequences=32)


class HeldRunner(FakeRunner):
    """A step ends only when the test says so."""

    stage_count = 3
    supports_overlap = False

    def __init__(self):
        super().__init__(CAPACITY)
        self.started = SimpleQueue()

    def forward(self, step):
        self._step = step

    def sample(self, given):
        self.started.put((self._step, given, future := Future()))
        return future


def test_time_that_is_lent_after_decodes_counts_as_busy():
    reports, loans = SimpleQueue(), []

    def lend(_):
        loans.append(0.02)
        time.sleep(loans[-1])

    runner, cost_model = FakeRunner(CAPACITY), StepCostModel(9, 1000)
    engine = Engine(runner, CAPACITY, cost_model, NO_STORE, None, reports.put, bool, lend)
    engine.submit(Request(0, b"", array("i", prompt_of(3)), Generate(GREEDY, 4)))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(engine.run)
        try:
            while (report := reports.get(timeout=10)).totals.generated_tokens < 4:
                pass
        finally:
            engine.stop()
    assert len(loans) == 3  # not after the step that gives the first token
    assert report.busy_seconds >= sum(loans)


@pytest.mark.parametrize(
    ("prompts", "max_tokens", "sizes"),
    [([prompt_of(3, n) for n in range(6)], 9, [2, 2, 2]), ([prompt_of(400)], 1, [32, 32, 32])],
    ids=["decodes", "one prompt"],
)
def test_steps_overlap(prompts, max_tokens, sizes):
    runner, events = HeldRunner(), []

    def take(report):
        events.extend(event for event in single_events(report.events) if isinstance(event, Tokens))

    engine = Engine(runner, CAPACITY, StepCostModel(9, 1000), NO_STORE, None, take, bool)
    for number, prompt in enumerate(prompts):
        engine.submit(Request(number, b"", array("i", prompt), Generate(GREEDY, max_tokens)))

    def finish(step, given, future):
        future.set_result(runner.run(step, given))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(engine.run)
        try:
            finish(*runner.started.get(timeout=10))
            held = [runner.started.get(timeout=10) for _ in sizes]
            assert [len(step.token_ids) for step, *_ in held] == sizes
            assert runner.started.empty()
            assert engine.step_seconds > 0
            for step in held:
                finish(*step)
            while sum(bool(event.finish_reason) for event in events) < len(prompts):
                if not runner.started.empty():
                    finish(*runner.started.get())
        finally:
            engine.stop()
    for number, prompt in enumerate(prompts):
        token_ids = [s.token_id for e in events if e.request_id == number for s in e.sampled]
        assert token_ids == expected(prompt, max_tokens)


@pytest.mark.parametrize(("stages", "in_flight", "decode_count"), [(3, 2, 3), (4, 1, 8), (4, 4, 7)])
def test_decodes_take_turns_however_soon_steps_finish(stages, in_flight, decode_count):
    rig = Rig(pages=256, stages=stages)
    for number in range(decode_count):
        rig.generate(number, prompt_of(3, number), 400)
    for _ in range(200):
        if not rig.plan() or len(rig.steps) == in_flight:
            rig.finish_step()
    counts = [len(rig.outputs[number]) for number in range(decode_count)]
    assert 40 < min(counts) >= max(counts) - 1


@contextmanager
def running_engine(gate, store=NO_STORE, capacity=CAPACITY):
    """Yield an engine and the queue of its events. `gate` is opened at the end."""
    events = SimpleQueue()

    def take(report):
        for event in single_events(report.events):
            events.put(event)

    engine = Engine(FakeRunner(capacity), capacity, StepCostModel(9, 1000), store, None, take, bool)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(engine.run)
        try:
            yield engine, events
        finally:
            gate.set()
            engine.stop()
    running.result()


def next_answer(events):
    """Read events until a request ends, and return its id and all tokens that came meanwhile."""
    token_ids = []
    while True:
        if isinstance(event := events.get(timeout=10), Tokens):
            token_ids += [sampled.token_id for sampled in event.sampled]
            if event.finish_reason:
                return event.request_id, token_ids


def test_a_stuck_mask_holds_up_no_other_grammar_and_a_resumed_one_goes_on_as_it_would_have(
    monkeypatch,
):
    compiler = GrammarCompiler([b"%d" % n for n in range(1000)], (), frozenset([999]))
    stuck, gate = compiler.compile("start: /[1-4]+/"), threading.Event()
    run = FillMasks.run
    monkeypatch.setattr(
        FillMasks, "run", lambda call: (call.requests[0].request_id or gate.wait()) and run(call)
    )

    def request(number, matcher, resumed=()):
        goal = Generate(GREEDY, 90, matcher=matcher, resumed=tuple(resumed))
        return Request(number, b"", array("i", prompt_of(5)), goal)

    grammar = "start: /(1[0-4]|2[5-9]){500}/"
    with running_engine(gate) as (engine, events):
        engine.submit(request(0, stuck))
        engine.submit(request(1, compiler.compile(grammar)))
        number, answer = next_answer(events)
        assert (number, len(answer)) == (1, 90)
        engine.submit(request(2, compiler.compile(grammar), answer[:75]))
        assert next_answer(events) == (2, answer[75:])
        gate.set()
        assert next_answer(events)[0] == 0


def test_one_tenants_stuck_fetches_do_not_hold_up_anothers_hand_off():
    gate = threading.Event()

    def fetch(copy):
        if copy.tenant == "stuck":
            gate.wait()
        return Fetched()

    store = SimpleNamespace(fetch=fetch, save=lambda copy: len(copy.pages), touch=bool)
    with running_engine(gate, store) as (engine, events):
        for number, tenant in enumerate(["stuck"] * 20 + ["other"]):
            prompt = array("i", prompt_of(16, number))
            engine.submit(Request(number, b"", prompt, PrefillOnly(), tenant=tenant))
        event = events.get(timeout=10)
        assert (type(event), event.request_id) == (BlocksSaved, 20)


def test_a_long_prompt_is_hashed_aside_with_the_same_hashes_and_can_be_cancelled_meanwhile():
    capacity = Capacity(page_count=700, context_tokens=5000, step_tokens=4096, max_sequences=4)
    prompt, saved = array("i", prompt_of(4500)), []
    store = SimpleNamespace(fetch=NO_STORE.fetch, touch=bool)
    store.save = lambda copy: saved.extend(copy.block_hashes) or len(copy.pages)
    with running_engine(threading.Event(), store, capacity) as (engine, events):
        engine.submit(Request(0, b"other", prompt, Generate(GREEDY, 400)))
        engine.cancel(0)
        engine.submit(Request(1, b"root", prompt, Generate(GREEDY, 3)))
        assert next_answer(events) == (1, expected(prompt, 3))
    assert saved == hash_blocks(b"root", prompt)
