"""Snapshots: what sliding windows and recurrent layers need to resume after a prefix.

Those layers form a model's bounded KV group, whose memory does not grow with the context. A
snapshot at n blocks is that group's last few blocks before n: a window's worth, or the one that
holds the recurrent state. They are ordinary blocks, named after those of the full group.
"""

from collections.abc import Callable
from dataclasses import dataclass

from staffel_engine.kv.block_hash import blocks_for

FULL_GROUP, BOUNDED_GROUP = 0, 1

_FLIPPED = bytes(byte ^ 0xA5 for byte in range(256))


@dataclass(frozen=True, slots=True)
class BoundedGroup:
    """The rules of a model's bounded KV group."""

    depth: int  # blocks in a snapshot
    is_recurrent: bool
    interval: int  # a snapshot is taken at each multiple of this many blocks, among other places

    @property
    def sequence_pages(self) -> int:
        """The most that a sequence holds between steps: a window also has a block to fill."""
        return self.depth + (not self.is_recurrent)

    def min_pages(self, sequence_count: int, step_tokens: int) -> int:
        """Enough for so many running sequences, one step's new blocks, and a fetched snapshot."""
        step_pages = 3 if self.is_recurrent else blocks_for(step_tokens) + 1
        return sequence_count * self.sequence_pages + step_pages + self.depth


def bounded_hash(block_hash: bytes) -> bytes:
    """Name the bounded group's block at the same place as this one of the full group.

    It changes each byte by itself, so it also turns index keys into index keys.
    """
    return block_hash.translate(_FLIPPED)


def snapshot_blocks(block_count: int, depth: int) -> range:
    """The blocks that make up the snapshot after a prefix of this length."""
    return range(max(0, block_count - depth), block_count)


def last_snapshot(has_block: Callable[[int], bool], depth: int, least: int, most: int) -> int:
    """Find the longest prefix, above `least` blocks and up to `most`, with a whole snapshot.

    Returns 0 if there is none.
    """
    end = block = most
    while end > least:
        if block <= max(0, end - depth):
            return end
        block -= 1
        if not has_block(block):
            end = block
    return 0
