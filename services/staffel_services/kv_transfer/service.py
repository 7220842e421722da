"""The kv-transfer service: decides what its node keeps, and tells workers where to read.

The workers move the bytes themselves, through shared memory or the bulk port.
"""

import asyncio
import logging
import secrets
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import groupby, takewhile

import grpc

from staffel.errors import StartupError
from staffel.internal.v1 import cache_index_pb2_grpc
from staffel.internal.v1 import kv_transfer_pb2 as pb
from staffel.internal.v1 import kv_transfer_pb2_grpc as rpc
from staffel.net import ports
from staffel.net.endpoints import Role
from staffel.net.rpc import ServerContext
from staffel.runtime.service import Condition, Service
from staffel.settings.schema import KvTransferSettings
from staffel.telemetry.tracing import call_headers, remote_span
from staffel_engine.kv.tiers import Tier
from staffel_services.block_feed import BlockFeed, wire_tier
from staffel_services.block_socket import HASH_BYTES
from staffel_services.kv_transfer.bulk_server import BulkServer
from staffel_services.kv_transfer.disk import DiskTier
from staffel_services.kv_transfer.memory import MemoryTier
from staffel_services.kv_transfer.neighbours import Neighbours

log = logging.getLogger(__name__)

_UPKEEP_SECONDS = 5.0
_OPEN_SECONDS = 5.0  # a large or slow disk goes on being read while the service runs
_FLUSH_SECONDS = 2.0
_FULL = 0.9
_MAX_PEERS = 3  # in one answer


class KvTransfer(rpc.KvTransferServiceServicer):
    def __init__(
        self, node: str, memory: MemoryTier, disk: DiskTier, neighbours: Neighbours, bulk_port: int
    ) -> None:
        self._node = node
        self._memory = memory
        self._disk = disk
        self._inventories = {Tier.MEMORY: memory.inventory, Tier.DISK: disk.inventory}
        self._neighbours = neighbours
        self._bulk_port = bulk_port

    def condition(self) -> Condition:
        counts = {
            "unwritten_bytes": self._disk.unwritten_bytes,
            "dropped_blocks": self._disk.dropped_blocks,
            "other_nodes": len(self._neighbours),
        }
        for tier, inventory in self._inventories.items():
            counts |= {
                f"{tier.name.lower()}_blocks": len(inventory),
                f"{tier.name.lower()}_used_bytes": inventory.used_bytes,
                f"{tier.name.lower()}_budget_bytes": inventory.budget_bytes,
            }
        return Condition(counts=counts, warnings=self._memory.warnings + self._disk.warnings)

    async def maintain(self) -> None:
        while True:
            self._memory.sweep_staged()
            self._memory.fit()
            self._disk.maintain()
            await asyncio.sleep(_UPKEEP_SECONDS)

    async def GetStore(
        self, request: pb.GetStoreRequest, context: ServerContext
    ) -> pb.GetStoreResponse:
        return pb.GetStoreResponse(
            node=self._node,
            block_folder=str(self._memory.block_folder),
            staging_folder=str(self._memory.staging_folder),
            marker_file=str(self._memory.marker_file),
        )

    async def Locate(self, request: pb.LocateRequest, context: ServerContext) -> pb.LocateResponse:
        with remote_span("locate blocks", call_headers(context)) as span:
            block_hashes = list(request.block_hashes)
            sources = self._locate_here(block_hashes)
            for _ in range(0 if request.only_here else _MAX_PEERS):
                rest = block_hashes[_block_count(sources) :]
                if not rest or not (
                    peer := await self._neighbours.locate(rest, request.likely_node)
                ):
                    break
                sources += [peer, *self._locate_here(rest[peer.block_count :])]
            found = _block_count(sources)
            span.set_attributes(
                {"staffel.blocks.asked": len(block_hashes), "staffel.blocks.found": found}
            )
            return pb.LocateResponse(sources=sources, bulk_port=self._bulk_port)

    async def Probe(self, request: pb.ProbeRequest, context: ServerContext) -> pb.ProbeResponse:
        joined, (memory, disk) = request.block_hashes, self._inventories.values()
        block_hashes = [joined[i : i + HASH_BYTES] for i in range(0, len(joined), HASH_BYTES)]
        pairs = zip(block_hashes, await self._neighbours.probe(block_hashes), strict=True)
        return pb.ProbeResponse(is_stored=[far or h in memory or h in disk for h, far in pairs])

    async def Offer(self, request: pb.OfferRequest, context: ServerContext) -> pb.OfferResponse:
        self._memory.fit()
        block_hashes, memory = list(request.block_hashes), self._memory.inventory
        memory.order.touch(block_hashes)
        inventories = [
            inventory for inventory in self._inventories.values() if inventory.budget_bytes
        ]
        if not request.only_if_lost:
            inventories = inventories[:1]
        elif inventories == [memory] and memory.used_bytes > _FULL * memory.budget_bytes:
            inventories = []  # memory is full, so saving them again would only evict others
        wanted = [
            bool(inventories) and not any(block_hash in each for each in inventories)
            for block_hash in block_hashes
        ]
        return pb.OfferResponse(wanted=wanted, bulk_port=self._bulk_port)

    async def Commit(self, request: pb.CommitRequest, context: ServerContext) -> pb.CommitResponse:
        with remote_span("commit blocks", call_headers(context)) as span:
            span.set_attribute("staffel.blocks.written", len(request.block_hashes))
            try:
                self._memory.commit(request.block_hashes, request.writer, self._disk.keep)
            except OSError as error:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            return pb.CommitResponse()

    async def Discard(
        self, request: pb.DiscardRequest, context: ServerContext
    ) -> pb.DiscardResponse:
        if request.node:
            await self._neighbours.discard(request.node, request.block_hashes)
        for tier, inventory in self._inventories.items():
            # If the first block is gone it was merely evicted, and the rest are still good.
            if Tier(request.tier) in (tier, Tier.NONE) and request.block_hashes[0] in inventory:
                log.warning("a KV block in %s is damaged or missing", tier.name.lower())
                inventory.remove(request.block_hashes)
                break
        return pb.DiscardResponse()

    async def Visit(self, request: pb.VisitRequest, context: ServerContext) -> pb.VisitResponse:
        block_hashes, memory = list(request.block_hashes), self._memory.inventory
        # Write the blocks that the disk dropped because it was too busy when they arrived.
        self._disk.keep(
            {
                block_hash: memory.size_of(block_hash)
                for block_hash in block_hashes
                if block_hash in memory
            },
            is_request_over=True,
        )
        for inventory in self._inventories.values():
            if inventory.budget_bytes:
                order = inventory.order
                touch = order.touch_snapshots if request.are_snapshots else order.touch
                touch(block_hashes, request.session)
        return pb.VisitResponse()

    def _locate_here(self, block_hashes: list[bytes]) -> list[pb.Source]:
        def nearest(block_hash: bytes) -> Tier:
            return next(
                (t for t, inventory in self._inventories.items() if block_hash in inventory),
                Tier.NONE,
            )

        tiers = list(takewhile(bool, map(nearest, block_hashes)))
        for inventory in self._inventories.values():
            inventory.order.touch(block_hashes[: len(tiers)])
        return [
            pb.Source(block_count=len(list(run)), tier=wire_tier(tier))
            for tier, run in groupby(tiers)
        ]


def _block_count(sources: Sequence[pb.Source]) -> int:
    return sum(source.block_count for source in sources)


async def main(service: Service, settings: KvTransferSettings) -> None:
    feed = BlockFeed(secrets.token_hex(8), settings.node, [Tier.MEMORY, Tier.DISK])
    folder = settings.store_dir.resolve()
    try:
        memory = MemoryTier(folder, settings.store_bytes, partial(feed.update, Tier.MEMORY))
    except OSError as error:
        raise StartupError(f"cannot use {folder} as --store-dir: {error.strerror}") from None
    with closing(memory), ports.bind(ports.with_port(settings.listen, settings.bulk_port)) as bound:
        root = settings.disk_dir or settings.state_dir / "kv"
        disk = DiskTier(root, settings.disk_bytes, memory, partial(feed.update, Tier.DISK))
        with suppress(TimeoutError):
            await asyncio.wait_for(disk.is_opened.wait(), _OPEN_SECONDS)
        for warning in memory.warnings:
            log.warning(warning)
        bulk = BulkServer(bound, service.credentials, memory, disk)
        neighbours = Neighbours(settings.node, service.peers)
        service.peers.follow([Role.KV_TRANSFER], neighbours.follow)
        transfer = KvTransfer(settings.node, memory, disk, neighbours, bulk.port)
        rpc.add_KvTransferServiceServicer_to_server(transfer, service.server)
        cache_index_pb2_grpc.add_BlockHolderServiceServicer_to_server(feed, service.server)
        await service.serve(transfer, [pb.DESCRIPTOR], bulk.run(), transfer.maintain())
        with suppress(TimeoutError):
            await asyncio.wait_for(disk.close(), _FLUSH_SECONDS)
