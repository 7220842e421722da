"""The cache-index service: it follows every holder's blocks, and answers prefix lookups.

A holder's entries last only as long as its call. So a restart on either side needs no repair: the
next call begins with everything that the holder has.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, takewhile

from staffel.internal.v1 import cache_index_pb2 as pb
from staffel.internal.v1 import cache_index_pb2_grpc as rpc
from staffel.net.endpoints import WORKER_ROLES, Role
from staffel.net.rpc import ServerContext
from staffel.runtime.mailbox import Changes
from staffel.runtime.peers import Peer
from staffel.runtime.service import Condition, Service
from staffel.settings.schema import ServiceSettings
from staffel.telemetry.tracing import call_headers, remote_span
from staffel_services.cache_index.table import BlockTable, HolderTier

log = logging.getLogger(__name__)

_MIN_CLAIM_BLOCKS = 8  # computing fewer is about as quick as waiting for them
_INDEX_LAG_SECONDS = 0.25  # a computed block is saved and indexed within this time


class CacheIndex(rpc.CacheIndexServiceServicer):
    def __init__(self) -> None:
        self._table = BlockTable()
        self._holders: dict[Peer, dict[int, HolderTier]] = {}  # by tier
        self._claims: Counter[int] = Counter()
        self._resync_count = 0
        self._changes = Changes()
        self._departures = Changes()

    def condition(self) -> Condition:
        entries = [entry for tiers in self._holders.values() for entry in tiers.values()]
        counts = {
            "holders": len(self._holders),
            "nodes": len({entry.location.node for entry in entries}),
            "blocks": sum(len(entry.keys) for entry in entries),
            "claimed_blocks": len(self._claims),
            "resyncs": self._resync_count,
        }
        return Condition(counts=counts)

    async def follow(self, peer: Peer) -> None:
        watch = rpc.BlockHolderServiceStub(peer.channel).WatchBlocks
        call, numbers = watch(pb.WatchBlocksRequest(), wait_for_ready=True), count()
        try:
            async for changes in call:
                if fault := self._apply(self._holders.setdefault(peer, {}), changes, next(numbers)):
                    log.warning("%s %s, so it is read anew", peer.endpoint.address, fault)
                    self._resync_count += 1
                    return
                self._changes.notify()
        finally:
            call.cancel()
            for entry in self._holders.pop(peer, {}).values():
                self._table.close(entry)
            self._departures.notify()

    async def sweep(self) -> None:
        async for _ in self._departures.watch(0):
            for _ in self._table.sweep():
                await asyncio.sleep(0)

    async def Lookup(self, request: pb.LookupRequest, context: ServerContext) -> pb.LookupResponse:
        with remote_span("look up prefix", call_headers(context)) as span:
            span.set_attribute("staffel.blocks.asked", len(keys := _split(request.keys)))
            return self._table.look_up(keys, request.with_gaps)

    # Writing to the context, unlike yielding, lets a cancelled call clean up at once.
    async def Claim(self, request: pb.ClaimRequest, context: ServerContext) -> None:  # type: ignore[override]
        keys = _split(request.keys)
        with remote_span("look up prefix", call_headers(context)) as span:
            span.set_attribute("staffel.blocks.asked", len(keys))
            found = self._table.look_up(keys)
            # There is no await between the last check of the claims and the new claim.
            while len(awaited := self._claimed(keys, _block_count(found))) >= _MIN_CLAIM_BLOCKS:
                span.set_attribute("staffel.blocks.awaited", len(awaited))
                await self._wait_for(awaited, context)
                found = self._table.look_up(keys)
        missing = keys[_block_count(found) :]
        if len(missing) < _MIN_CLAIM_BLOCKS:
            await context.write(pb.ClaimResponse(result=found))
            return
        with self._claiming(missing):
            await context.write(pb.ClaimResponse(result=found))
            await asyncio.Event().wait()

    def _apply(
        self, tiers: dict[int, HolderTier], changes: pb.WatchBlocksResponse, due: int
    ) -> str:
        """Apply a change. Return why the holder must be read again from the start, or "" if it need
        not.
        """
        if changes.number != due:
            return "left a gap in its events"
        if any(
            other.location.incarnation != changes.location.incarnation for other in tiers.values()
        ):
            return "has restarted"
        if not (entry := tiers.get(changes.location.tier)):
            entry = tiers[changes.location.tier] = self._table.open(changes.location)
        self._table.add(entry, changes.added)
        self._table.remove(entry, changes.removed)
        return "" if len(entry.keys) == changes.block_count else "counts other blocks"

    def _claimed(self, keys: Sequence[int], first: int) -> list[int]:
        return list(takewhile(self._claims.__contains__, keys[first:]))

    async def _wait_for(self, keys: Sequence[int], context: ServerContext) -> None:
        """Wait until these blocks are held, or until nobody is computing the next one."""
        for done, key in enumerate(keys):
            if self._table.is_held(key):
                continue
            await context.write(pb.ClaimResponse(awaited_block_count=len(keys) - done))
            async for _ in self._changes.watch(0):
                if self._table.is_held(key):
                    break
                if key not in self._claims:
                    return
        with suppress(TimeoutError):
            async with asyncio.timeout(_INDEX_LAG_SECONDS):
                async for _ in self._changes.watch(0):
                    if self._table.is_stored(keys[-1]):
                        return

    @contextmanager
    def _claiming(self, keys: Sequence[int]) -> Iterator[None]:
        def release() -> None:
            for key in keys:
                self._claims[key] -= 1
                if not self._claims[key]:
                    del self._claims[key]
            self._changes.notify()

        self._claims.update(keys)
        try:
            yield
        finally:
            asyncio.get_running_loop().call_later(_INDEX_LAG_SECONDS, release)


def _split(joined: bytes) -> Sequence[int]:
    return memoryview(joined).cast("Q")


def _block_count(found: pb.LookupResponse) -> int:
    return sum(run.block_count for run in found.runs)


async def main(service: Service, settings: ServiceSettings) -> None:
    index = CacheIndex()
    rpc.add_CacheIndexServiceServicer_to_server(index, service.server)
    service.peers.follow([*WORKER_ROLES, Role.KV_TRANSFER], index.follow)
    await service.serve(index, [pb.DESCRIPTOR], index.sweep())
