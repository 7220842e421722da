"""The prefill service: computes a prompt's KV blocks, saves them, and announces each chunk.

It holds nothing for the decode worker, which fetches the blocks from the store.
"""

import asyncio
import logging
from collections.abc import AsyncIterator

import grpc

from staffel.internal.v1 import prefill_pb2 as pb
from staffel.internal.v1 import prefill_pb2_grpc as rpc
from staffel.net.rpc import ServerContext
from staffel.runtime.service import Service
from staffel.settings.schema import WorkerSettings
from staffel.telemetry.tracing import call_headers, remote_span, trace_context
from staffel_engine.contracts.messages import BlocksSaved, Event, ImageFailed, PrefillOnly
from staffel_engine.kv.block_hash import BLOCK_TOKENS
from staffel_services.block_feed import wire_tier
from staffel_services.prefill.lender import Lender
from staffel_services.worker.loading.loader import load_model
from staffel_services.worker.validation import UnservableRequest, read_tokens
from staffel_services.worker.worker import HEARTBEAT_SECONDS, Worker

log = logging.getLogger(__name__)


class Prefill(rpc.PrefillServiceServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._lender = worker.mover and Lender(worker.engine, worker.mover, worker.card.layout)

    # Writing to the context, unlike yielding, lets a cancelled call clean up at once.
    async def Prefill(self, request: pb.PrefillRequest, context: ServerContext) -> None:  # type: ignore[override]
        events: asyncio.Queue[Event] = asyncio.Queue()
        with remote_span("prefill", call_headers(context)) as span:
            prompt = request.prompt
            goal = PrefillOnly(request.held_block_count, next_token=request.last_token_id)
            try:
                block_count = len(tokens := read_tokens(prompt)) // BLOCK_TOKENS
                span.set_attribute("staffel.blocks", block_count - request.held_block_count)
                job = self._worker.submit(prompt, tokens, goal, trace_context(), events.put_nowait)
            except UnservableRequest as error:
                log.info("refused a prompt: %s", error)
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            try:
                await self._announce(events, block_count, context)
            finally:
                self._worker.close(job)

    async def Lend(  # type: ignore[override]
        self, requests: AsyncIterator[pb.LendRequest], context: ServerContext
    ) -> None:
        if not self._lender:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it does not use NIXL")
        await self._lender.lend(requests, context)

    async def _announce(
        self, events: asyncio.Queue[Event], block_count: int, context: ServerContext
    ) -> None:
        ready = pb.BlocksReady()
        while ready.block_count < block_count:
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    event = await events.get()
            except TimeoutError:
                if not self._worker.is_stalled:
                    await context.write(pb.PrefillResponse())
                continue
            if isinstance(event, ImageFailed):
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, event.reason)
            if not isinstance(event, BlocksSaved):
                await context.abort(grpc.StatusCode.UNAVAILABLE, "blocks cannot be saved")
            ready = pb.BlocksReady(
                block_count=event.block_count,
                origins=map(wire_tier, event.origins),
                stored_tokens=event.stored_tokens,
                node=self._worker.card.node,
            )
            await context.write(pb.PrefillResponse(ready=ready))


async def main(service: Service, settings: WorkerSettings) -> None:
    worker = Worker(load_model(settings, generates=False), settings, service.credentials)
    rpc.add_PrefillServiceServicer_to_server(Prefill(worker), service.server)
    await worker.serve(service, pb.DESCRIPTOR)
