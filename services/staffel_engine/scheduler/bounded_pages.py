"""A sequence's pages in the bounded KV group: its sliding window, or its recurrent state.

It holds the pages of the snapshot at its last full block, and those that planned steps will write.
Older ones go back to the pool. There they stay cached only if they belong to a snapshot point, a
place where a later request may resume:

- the prompt's last block boundary, and the one before if that is within a few tokens of its end
- the last one of the answer
- where another prompt branches off
- each multiple of the group's interval
"""

from array import array
from collections.abc import Iterable

from staffel_engine.kv.block_hash import BLOCK_TOKENS, blocks_for
from staffel_engine.kv.snapshots import BoundedGroup, bounded_hash, last_snapshot, snapshot_blocks
from staffel_engine.scheduler.block_pool import BlockPool
from staffel_kernels.interface.shapes import NO_PAGE

# Chat templates end a prompt with tokens, such as an opened <think>, that the next turn drops.
_UNSTABLE_TOKENS = 6


class BoundedPages:
    """Snapshot points are counts of blocks. `block_hashes` is the sequence's own list."""

    def __init__(
        self,
        group: BoundedGroup,
        pool: BlockPool,
        block_hashes: list[bytes],
        prompt_length: int,
    ) -> None:
        self.group, self.pool = group, pool
        self.unsaved: list[int] = []  # blocks of snapshots that the store has not been offered
        self.branch_point = 0  # the end of the cached blocks that the sequence has found
        self._block_hashes = block_hashes
        ends = prompt_length - 1, prompt_length - _UNSTABLE_TOKENS
        self.prompt_points = {max(0, end) // BLOCK_TOKENS for end in ends}
        self._points = set(self.prompt_points)
        self._pages: dict[int, int] = {}  # by block, in order
        self._full = 0  # blocks that are computed
        self._covered = 0  # blocks whose entries of the page table are decided
        self._sent = 0  # and of those, the ones that the runner has or does not need
        self._kept = 0  # the last point whose snapshot was made or found

    def __len__(self) -> int:
        return len(self._pages)

    @property
    def decodes_end(self) -> int:
        """A token before this position needs no new page. A state is written by a block's last."""
        return self._covered * BLOCK_TOKENS + (BLOCK_TOKENS - 1) * self.group.is_recurrent

    @property
    def next_point(self) -> int:
        regular = (self._full // self.group.interval + 1) * self.group.interval
        return min(p for p in (regular, self.branch_point, *self._points) if p > self._full)

    def hash_of(self, block: int) -> bytes:
        return bounded_hash(self._block_hashes[block])

    def snapshot_hashes(self, point: int) -> list[bytes]:
        return [self.hash_of(block) for block in snapshot_blocks(point, self.group.depth)]

    def open(self, token_count: int) -> None:
        """Start with this many tokens to prefill."""
        # If its mask is late, the last token is computed again, from the state before its block.
        self.add_point((token_count - 1) // BLOCK_TOKENS)

    def add_point(self, block_count: int) -> None:
        self._points.add(block_count)

    def find(self, least: int, most: int, stored: frozenset[bytes] = frozenset()) -> int:
        """`last_snapshot` among the blocks that are in the pool or `stored`."""

        def has_block(block: int) -> bool:
            return (block_hash := self.hash_of(block)) in self.pool or block_hash in stored

        return last_snapshot(has_block, self.group.depth, least, most)

    def restore(self, block_count: int) -> None:
        """Continue from a snapshot that is in the pool. No step may be in flight."""
        blocks = snapshot_blocks(block_count, self.group.depth)
        pages = self.pool.share(self.snapshot_hashes(block_count))
        self._release(self._pages)
        self._pages = dict(zip(blocks, pages, strict=True))
        self._full = self._covered = self._kept = block_count
        self._sent = blocks.start

    def cover(self, end: int) -> int:
        """Take the pages that a chunk up to this position writes.

        Returns how far the chunk may go, which is less, or 0, if pages are short.
        """
        block_end = self._entries_for(end)
        wanted = list(range(self._covered, block_end))
        if self.group.is_recurrent:
            wanted = [b for b in wanted if b + 1 == block_end or self._is_point(b + 1)]
        if len(wanted) > self.pool.available:
            if not (wanted := wanted[: self.pool.available]):
                return 0
            block_end = wanted[-1] + 1
            end = block_end * BLOCK_TOKENS
        self._pages |= {block: self.pool.allocate() for block in wanted}
        self._covered = max(self._covered, block_end)
        return end

    def take_entries(self) -> tuple[int, "array[int]"]:
        """Return the page table's entries that the runner lacks, after the first one's index."""
        first, self._sent = self._sent, self._covered
        return first, array("i", [self._pages.get(b, NO_PAGE) for b in range(first, self._covered)])

    def advance(self, block_count: int) -> None:
        """Note that this many blocks are computed: cache new snapshots, and free old pages."""
        if block_count <= self._full:
            return
        for point in filter(self._is_point, range(self._full + 1, block_count + 1)):
            self._keep(point)
        self._full = block_count
        self._release([block for block in self._pages if block < block_count - self.group.depth])

    def keep_last(self) -> None:
        """Cache the snapshot at the last full block."""
        self._keep(self._full)

    def trim(self, computed: int) -> None:
        """Give back the pages that rejected drafts left unused. No step may be in flight."""
        self._covered = min(self._covered, self._entries_for(computed))
        self._sent = min(self._sent, self._covered)
        self._release([block for block in self._pages if block >= self._covered])

    def close(self) -> None:
        """Give up all pages. The last snapshot stays cached, for a preempted sequence's return."""
        self.keep_last()
        self._release(self._pages)
        self._full = self._covered = self._sent = self._kept = self.branch_point = 0

    def _entries_for(self, token_count: int) -> int:
        return token_count // BLOCK_TOKENS if self.group.is_recurrent else blocks_for(token_count)

    def _is_point(self, block_count: int) -> bool:
        is_regular = block_count % self.group.interval == 0
        return is_regular or block_count in self._points or block_count == self.branch_point

    def _keep(self, point: int) -> None:
        if point - 1 not in self._pages:  # it became a point after its chunk was planned
            return
        for block in range(max(self._kept, point - self.group.depth), point):
            if (block_hash := self.hash_of(block)) not in self.pool:
                self.pool.register(self._pages[block], block_hash)
            self.unsaved.append(block)
        self._kept = point

    def _release(self, blocks: Iterable[int]) -> None:
        self.pool.release([self._pages.pop(block) for block in list(blocks)])
