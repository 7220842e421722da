"""Both ends of the wire between a router and a decode worker, whose engine is played by hand."""

import asyncio
from array import array
from unittest.mock import Mock

import pytest

from staffel.internal.v1 import decode_pb2 as pb
from staffel.internal.v1.worker_pb2 import Card
from staffel.net.credentials import Credentials
from staffel.settings.schema import WorkerSettings
from staffel_engine.contracts.messages import FinishReason, NextTokens, Tokens
from staffel_engine.contracts.step import Capacity
from staffel_engine.engine import Report
from staffel_kernels.interface.sampling import Sampled
from staffel_services.decode.service import RouterLink
from staffel_services.router.routing.prompt import Prompt
from staffel_services.worker.loaded_model import LoadedModel
from staffel_services.worker.worker import Worker
from tests.fakes.runner import FakeRunner


@pytest.fixture
async def worker():
    capacity = Capacity(4, 64, 16, 4)
    model = LoadedModel(FakeRunner(capacity), capacity, b"", "", "cpu", 999, frozenset(), 9, {})
    settings = WorkerSettings(model="m", listen="127.0.0.1:1", endpoints="none")
    worker = Worker(model, settings, Credentials("token"))
    worker.engine = Mock()
    return worker


def start(sequence_id, card, token_ids=(1, 300, 5), **fields):
    command = pb.Command(sequence_id=sequence_id, start={"max_tokens": 9, **fields})
    Prompt("m", array("i", token_ids)).write(command.start.prompt, card)
    return command


async def events_of(link):
    return await asyncio.wait_for(link.events.take_all(), 5)


@pytest.mark.parametrize("takes_bytes", [True, False])
async def test_a_prompt_arrives_in_the_form_of_either_release(worker, takes_bytes):
    command = start(0, worker.card if takes_bytes else Card(), resumed_token_count=1)
    prompt = command.start.prompt
    assert (len(prompt.token_bytes), len(prompt.token_ids)) == ((12, 0) if takes_bytes else (0, 3))
    RouterLink(worker, None).handle(command)
    [request] = worker.engine.submit.call_args.args
    assert (request.prompt, request.goal.resumed) == (array("i", [1, 300]), (5,))


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"", "nothing to compute"), (b"12345", "whole number"), (b"\xff" * 4, "from 0 to 998")],
)
async def test_bad_bytes_are_refused(worker, data, reason):
    link, command = RouterLink(worker, None), start(0, worker.card)
    command.start.prompt.token_bytes = data
    link.handle(command)
    assert reason in (await events_of(link))[0].refused.reason


async def test_each_router_gets_its_own_tokens_in_order_and_in_a_form_that_it_reads(worker):
    new, old = RouterLink(worker, None), RouterLink(worker, None)
    new.takes_columns = True
    for link, sequence_id in [(new, 7), (old, 7), (new, 0), (new, 8)]:
        link.handle(start(sequence_id, worker.card))
    new.handle(pb.Command(sequence_id=8, cancel={}))
    last = Tokens(0, 5, (Sampled(14),), FinishReason.LENGTH, None)
    late = NextTokens([0], [6], [15])
    worker._take(Report([NextTokens([0, 1, 2, 3], [4] * 4, [10, 11, 12, 13]), last, late]))
    assert await events_of(new) == [
        pb.Event(next_tokens={"sequence_ids": [7, 0], "token_ids": [10, 12]}),
        pb.Event(sequence_id=7, tokens={"position": 5, "token_ids": [14], "finish_reason": 2}),
    ]
    assert await events_of(old) == [
        pb.Event(sequence_id=7, tokens={"position": 4, "token_ids": [11]})
    ]
    new.close()
    old.close()
    assert not worker.column_listeners
