"""Copies blocks on a worker of several ranks. A block is the same as that of a single rank.

For each batch the leader names the pages to all ranks at once, and each copies its own layers and
heads, which travel as one message. The leader joins or splits the blocks, since their checksums
cover them whole.
"""

from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from staffel_engine.config.kv_groups import kv_groups
from staffel_engine.config.layout import Shard, shards
from staffel_engine.runner.block_pieces import Piece
from staffel_engine.runner.rank_group import Channel
from staffel_kernels.interface.block_ring import BlockRing, Wait, batch_blocks
from staffel_kernels.interface.blocks import BlockCopier

_READ, _WRITE = range(2)  # a request is one of these, the KV group and the pages, as int32
_empty = partial(torch.empty, dtype=torch.uint8)


class FollowerCopier:
    """Serves the leader's copies from one rank's pages."""

    def __init__(self, channel: Channel, shard: Shard, own: Sequence[BlockCopier]) -> None:
        self._channel, self._own = channel, own
        self._buffers = [_piece_buffer(shard, group) for group in range(len(own))]

    def serve_one(self) -> None:
        verb, group, *pages = array("i", self._channel.receive(0))
        own, pieces = self._own[group], self._buffers[group][: len(pages)]
        if verb == _READ:
            for target, piece in zip(pieces.numpy(), own.read_blocks(pages), strict=True):
                target[...] = np.frombuffer(piece, np.uint8)
            self._channel.send_tensor(0, pieces)
        else:
            self._channel.receive_tensor(0, pieces)
            remaining = iter(pieces.numpy())

            def fill(buffer: memoryview) -> bool:
                np.frombuffer(buffer, np.uint8)[...] = next(remaining)
                return True

            own.write_blocks(pages, fill)
            self._channel.send(0, b"")


def leader_copiers(channel: Channel, shard: Shard, own: Sequence[BlockCopier]) -> list[BlockCopier]:
    """Make the whole model's copier for each KV group. One thread copies all batches, in turn."""
    thread = ThreadPoolExecutor(1, "blocks")
    return [_LeaderCopier(channel, thread, shard, group, each) for group, each in enumerate(own)]


class _LeaderCopier(BlockRing):
    def __init__(
        self, channel: Channel, thread: Executor, shard: Shard, group: int, own: BlockCopier
    ) -> None:
        self._channel, self._thread, self._group, self._own = channel, thread, group, own
        self._piece = Piece.of(shard, group)
        others = {each: Piece.of(each, group) for each in shards(shard.config, shard.layout)[1:]}
        self._others = {each.rank: piece for each, piece in others.items() if piece.size}
        # Ranks that hold the same piece share a buffer, and only one of them is read.
        holders = {piece: each for each, piece in others.items() if piece.size}
        self._buffers = {piece: _piece_buffer(each, group) for piece, each in holders.items()}
        self._sources = [each.rank for piece, each in holders.items() if piece != self._piece]
        read, write = (partial(self._start, copy) for copy in (self._join, self._split))
        super().__init__(kv_groups(Shard(shard.config))[group].block_bytes, _empty, read, write)

    def _start(
        self, copy: Callable[[Sequence[int], Tensor], None], pages: Sequence[int], blocks: Tensor
    ) -> Wait:
        return self._thread.submit(copy, pages, blocks).result

    def _ask(self, rank: int, verb: int, pages: Sequence[int]) -> Tensor:
        """Send a rank a request, and return the buffer for its pieces."""
        self._channel.send(rank, array("i", [verb, self._group, *pages]).tobytes())
        return self._buffers[self._others[rank]][: len(pages)]

    def _join(self, pages: Sequence[int], blocks: Tensor) -> None:
        arrivals = []
        for rank in self._sources:
            pieces = self._ask(rank, _READ, pages)
            arrivals.append((rank, pieces, self._channel.start_receive(rank, pieces)))
        for block, piece in zip(blocks.numpy(), self._own.read_blocks(pages), strict=True):
            self._piece.put(block[None], np.frombuffer(piece, np.uint8)[None])
        for rank, pieces, wait in arrivals:
            wait()
            self._others[rank].put(blocks.numpy(), pieces.numpy())

    def _split(self, pages: Sequence[int], blocks: Tensor) -> None:
        for piece, buffer in self._buffers.items():
            piece.take(blocks.numpy(), buffer[: len(pages)].numpy())
        sends = [self._channel.start_send(r, self._ask(r, _WRITE, pages)) for r in self._others]
        remaining = iter(blocks.numpy())

        def fill(buffer: memoryview) -> bool:
            self._piece.take(next(remaining)[None], np.frombuffer(buffer, np.uint8)[None])
            return True

        self._own.write_blocks(pages, fill)
        for rank, wait in zip(self._others, sends, strict=True):
            wait()
            self._channel.receive(rank)


def _piece_buffer(shard: Shard, group: int) -> Tensor:
    count = batch_blocks(kv_groups(Shard(shard.config))[group].block_bytes)
    return _empty(count, kv_groups(shard)[group].block_bytes)
