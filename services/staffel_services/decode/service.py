"""The decode service. Each router has one bidirectional call, which carries all its sequences."""

import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from opentelemetry import trace

from staffel.internal.v1 import decode_pb2 as pb
from staffel.internal.v1 import decode_pb2_grpc as rpc
from staffel.net.rpc import ServerContext
from staffel.runtime.mailbox import Mailbox
from staffel.runtime.service import Service
from staffel.settings.schema import WorkerSettings
from staffel.telemetry.request_ids import request_id_in, working_for
from staffel.telemetry.tracing import start_span, trace_context
from staffel_engine.contracts.grammar import Matcher
from staffel_engine.contracts.messages import Event, ImageFailed, NextTokens, Tokens
from staffel_services.decode.grammar_compiler import GrammarError
from staffel_services.decode.grammars import Grammars
from staffel_services.decode.wire import (
    read_goal,
    read_ready,
    write_columns,
    write_event,
    write_refusal,
    write_rows,
)
from staffel_services.worker.loading.loader import load_model
from staffel_services.worker.validation import UnservableRequest, read_tokens
from staffel_services.worker.worker import HEARTBEAT_SECONDS, Worker

log = logging.getLogger(__name__)

_HEARTBEAT = pb.Event()


@dataclass(frozen=True)
class _Running:
    request_id: int
    span: trace.Span


class RouterLink:
    """One router's sequences, by the ids that it gave them."""

    def __init__(self, worker: Worker, grammars: Grammars) -> None:
        self.events: Mailbox[pb.Event] = Mailbox()
        self.takes_columns = False
        self._worker = worker
        self._grammars = grammars
        self._compiling: dict[int, asyncio.Task[None]] = {}
        self._running: dict[int, _Running] = {}
        self._sequence_ids: dict[int, int] = {}  # of those running, by their request ids
        worker.column_listeners.add(self._forward_columns)

    def handle(self, command: pb.Command) -> None:
        kind = command.WhichOneof("kind")
        running = self._running.get(command.sequence_id)
        if running is None:
            if kind == "start":
                self._accept(command.sequence_id, command.start)
            elif kind == "cancel" and command.sequence_id in self._compiling:
                self._compiling.pop(command.sequence_id).cancel()
        elif kind == "blocks_ready":
            ready = command.blocks_ready
            self._worker.announce(read_ready(running.request_id, ready), ready.node, ready.lender)
        elif kind == "prefill_failed":
            self._worker.engine.fail_handoff(running.request_id)
        elif kind == "cancel":
            self._end(command.sequence_id)

    def close(self) -> None:
        self._worker.column_listeners.remove(self._forward_columns)
        for task in self._compiling.values():
            task.cancel()
        for sequence_id in list(self._running):
            self._end(sequence_id)

    def _accept(self, sequence_id: int, start: pb.Start) -> None:
        with working_for(request_id_in(start.trace_context)):
            if start.grammar:
                task = asyncio.create_task(self._compile(sequence_id, start))
                self._compiling[sequence_id] = task
            else:
                self._start(sequence_id, start, None)

    async def _compile(self, sequence_id: int, start: pb.Start) -> None:
        try:
            matcher = await self._grammars.matcher(start.grammar, start.prompt.tenant)
            self._start(sequence_id, start, matcher)
        except GrammarError as error:
            log.info("refused a sequence's grammar")  # the error may quote the schema
            self.events.put(write_refusal(sequence_id, str(error), is_grammar=True))
        del self._compiling[sequence_id]

    def _start(self, sequence_id: int, start: pb.Start, matcher: Matcher | None) -> None:
        span = start_span("decode", dict(start.trace_context))
        listener = partial(self._forward, sequence_id)
        try:
            tokens = read_tokens(start.prompt)
            goal = read_goal(start, tokens, matcher)
            request_id = self._worker.submit(
                start.prompt, tokens, goal, trace_context(span), listener
            )
        except UnservableRequest as error:
            span.end()
            log.info("refused a sequence: %s", error)
            self.events.put(write_refusal(sequence_id, str(error)))
        else:
            self._running[sequence_id] = _Running(request_id, span)
            self._sequence_ids[request_id] = sequence_id

    def _forward(self, sequence_id: int, event: Event) -> None:
        self.events.put(write_event(sequence_id, event))
        if isinstance(event, ImageFailed) or (isinstance(event, Tokens) and event.finish_reason):
            self._end(sequence_id)

    def _forward_columns(self, columns: NextTokens) -> None:
        if not self.takes_columns:
            for row in write_rows(columns, self._sequence_ids):
                self.events.put(row)
        elif event := write_columns(columns, self._sequence_ids):
            self.events.put(event)

    def _end(self, sequence_id: int) -> None:
        running = self._running.pop(sequence_id)
        del self._sequence_ids[running.request_id]
        self._worker.close(running.request_id)
        running.span.end()


class Decode(rpc.DecodeServiceServicer):
    def __init__(self, worker: Worker, grammars: Grammars) -> None:
        self._worker = worker
        self._grammars = grammars

    async def Generate(  # type: ignore[override]
        self, requests: AsyncIterator[pb.GenerateRequest], context: ServerContext
    ) -> None:
        link = RouterLink(self._worker, self._grammars)

        async def send_events() -> None:
            while True:
                events = [
                    event for event in await link.events.take_all() if event is not _HEARTBEAT
                ]
                is_draining = self._worker.is_draining
                await context.write(pb.GenerateResponse(events=events, is_draining=is_draining))

        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                if not self._worker.is_stalled:
                    link.events.put(_HEARTBEAT)

        try:
            async with asyncio.TaskGroup() as group:
                senders = [group.create_task(send_events()), group.create_task(beat())]
                async for request in requests:
                    link.takes_columns = request.takes_next_tokens
                    for command in request.commands:
                        link.handle(command)
                for sender in senders:
                    sender.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None  # unwrapped, so gRPC recognises its own errors
        finally:
            link.close()


async def main(service: Service, settings: WorkerSettings) -> None:
    model = load_model(settings)
    worker = Worker(model, settings, service.credentials)
    rpc.add_DecodeServiceServicer_to_server(Decode(worker, Grammars(model)), service.server)
    await worker.serve(service, pb.DESCRIPTOR)
