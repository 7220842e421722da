"""The other nodes' stores, and which of them has the blocks that this one lacks."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import grpc

from staffel.internal.v1 import cache_index_pb2 as index_pb
from staffel.internal.v1 import kv_transfer_pb2 as pb
from staffel.internal.v1.cache_index_pb2_grpc import CacheIndexServiceStub
from staffel.internal.v1.kv_transfer_pb2_grpc import KvTransferServiceStub
from staffel.net.endpoints import Role
from staffel.net.ports import with_port
from staffel.runtime.peers import Peer, Peers
from staffel.telemetry.tracing import trace_metadata
from staffel_engine.kv.block_hash import joined_keys

_INDEX_SECONDS = 0.25
_CALL_SECONDS = 1.0
_BACKOFF_SECONDS = 5.0  # for a node that did not answer
_MAX_CANDIDATES = 2


@dataclass
class _Neighbour:
    peer: Peer
    backoff_until: float = 0.0


class Neighbours:
    def __init__(self, node: str, peers: Peers) -> None:
        self._node = node
        self._peers = peers
        self._by_node: dict[str, _Neighbour] = {}

    def __len__(self) -> int:
        return len(self._by_node)

    async def follow(self, peer: Peer) -> None:
        """Keep a peer listed under its node's name until the connection is lost.

        The name is asked for on each connection, since another node may take over the address.
        """
        greet = KvTransferServiceStub(peer.channel).GetStore
        node = (await greet(pb.GetStoreRequest(), wait_for_ready=True)).node
        if node == self._node:
            await asyncio.Event().wait()
        neighbour = self._by_node[node] = _Neighbour(peer)
        try:
            await peer.channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
        finally:
            if self._by_node.get(node) is neighbour:
                del self._by_node[node]

    async def locate(self, block_hashes: Sequence[bytes], likely_node: str) -> pb.Source | None:
        """Find a node that has the first of these blocks, and as many of the next as possible."""
        if source := await self._ask(likely_node, block_hashes):
            return source
        for node in (await self._holders(block_hashes))[:_MAX_CANDIDATES]:
            if source := await self._ask(node, block_hashes):
                return source
        return None

    async def probe(self, block_hashes: Sequence[bytes]) -> list[bool]:
        """Ask cache-index which of these blocks a store on another node has."""
        held = await self._look_up(block_hashes, with_gaps=True)
        is_usable = [
            p.tier != index_pb.TIER_POOL and self._is_usable(p.node) for p in held.locations
        ]
        found: list[bool] = []
        for run in held.runs:
            found += [any(is_usable[i] for i in run.locations)] * run.block_count
        return found + [False] * (len(block_hashes) - len(found))

    async def discard(self, node: str, block_hashes: Sequence[bytes]) -> None:
        if neighbour := self._by_node.get(node):
            with suppress(grpc.RpcError):
                discard = KvTransferServiceStub(neighbour.peer.channel).Discard
                await discard(pb.DiscardRequest(block_hashes=block_hashes), timeout=_CALL_SECONDS)

    def _is_usable(self, node: str) -> bool:
        return node in self._by_node and time.monotonic() >= self._by_node[node].backoff_until

    async def _ask(self, node: str, block_hashes: Sequence[bytes]) -> pb.Source | None:
        if not self._is_usable(node):
            return None
        neighbour, request = (
            self._by_node[node],
            pb.LocateRequest(block_hashes=block_hashes, only_here=True),
        )
        locate = KvTransferServiceStub(neighbour.peer.channel).Locate
        try:
            found = await locate(request, timeout=_CALL_SECONDS, metadata=trace_metadata())
        except grpc.RpcError:
            neighbour.backoff_until = time.monotonic() + _BACKOFF_SECONDS
            return None
        if not (count := sum(source.block_count for source in found.sources)):
            return None
        address = with_port(neighbour.peer.endpoint.address, found.bulk_port)
        return pb.Source(block_count=count, tier=index_pb.TIER_PEER, node=node, address=address)

    async def _holders(self, block_hashes: Sequence[bytes]) -> list[str]:
        """Ask cache-index which nodes hold the blocks, best first. One on disk counts for half."""
        held = await self._look_up(block_hashes)
        scores = Counter[str]()
        unbroken = set(filter(self._is_usable, self._by_node))
        for run in held.runs:
            stores = [
                p for i in run.locations if (p := held.locations[i]).tier != index_pb.TIER_POOL
            ]
            unbroken &= {location.node for location in stores}
            in_memory = {
                location.node for location in stores if location.tier == index_pb.TIER_MEMORY
            }
            scores.update({node: run.block_count * (1 + (node in in_memory)) for node in unbroken})
        return sorted(scores, key=lambda node: (-scores[node], secrets.randbits(16)))

    async def _look_up(
        self, block_hashes: Sequence[bytes], with_gaps: bool = False
    ) -> index_pb.LookupResponse:
        if self._by_node and (indexes := self._peers.of(Role.CACHE_INDEX)):
            lookup = CacheIndexServiceStub(secrets.choice(indexes).channel).Lookup
            request = index_pb.LookupRequest(keys=joined_keys(block_hashes), with_gaps=with_gaps)
            with suppress(grpc.RpcError):
                return await lookup(request, timeout=_INDEX_SECONDS, metadata=trace_metadata())
        return index_pb.LookupResponse()
