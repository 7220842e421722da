"""The eviction policy of the prefix cache and of the store's tiers: session-aware LRU."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

# A block of a live branch may stay unused this many times as long as any other. It is not pinned
# for ever, because most sessions are never ended.
LIVE_ADVANTAGE = 32
# The oldest sessions are forgotten when branches add up to several times what the tier holds.
_BRANCH_BLOCKS_PER_BLOCK = 4
_MIN_BRANCH_BLOCKS = 1 << 16
_SESSION_BLOCKS = 4  # a session's own overhead, counted in blocks
_RELEASED = -(1 << 62)  # a time of last use that is older than any other


@dataclass(frozen=True, slots=True)
class _Branch:
    block_hashes: tuple[bytes, ...]
    touched_at: int


class EvictionOrder:
    """Orders blocks for eviction: least recently used first, but aware of sessions.

    The blocks of a session's latest sequence, its live branch, outlast unprotected blocks. Blocks
    that a session has branched away from are evicted first. Time is a count of uses.
    """

    def __init__(self, unprotected_share: float = 0) -> None:
        """Use plain LRU order while unprotected blocks are under `unprotected_share` of all."""
        self._unprotected_share = unprotected_share
        self._now = 0
        # Both give the time of last use, oldest first.
        self._unprotected: OrderedDict[bytes, int] = OrderedDict()
        self._live: OrderedDict[bytes, int] = OrderedDict()
        self._branches: OrderedDict[bytes, _Branch] = OrderedDict()  # by session, oldest first
        self._branch_counts: Counter[bytes] = Counter()  # live branches by block, held here or not
        self._branch_blocks = 0
        self._max_branch_blocks = _MIN_BRANCH_BLOCKS

    def __len__(self) -> int:
        return len(self._unprotected) + len(self._live)

    def __iter__(self) -> Iterator[bytes]:
        """Iterate roughly in the order of eviction."""
        return chain(self._unprotected, self._live)

    def is_live(self, block_hash: bytes) -> bool:
        """Whether a session's live branch has this block."""
        return block_hash in self._branch_counts

    def use(self, block_hash: bytes) -> None:
        """Add a block, or make it the most recent."""
        queue = self._live if block_hash in self._branch_counts else self._unprotected
        self._now += 1
        queue[block_hash] = self._now
        queue.move_to_end(block_hash)

    def add_all(self, block_hashes: Sequence[bytes]) -> None:
        """As `use` for each block, but quicker, for blocks that are not here."""
        live, unprotected, counts = self._live, self._unprotected, self._branch_counts
        for now, block_hash in enumerate(block_hashes, self._now + 1):
            (live if block_hash in counts else unprotected)[block_hash] = now
        self._now += len(block_hashes)

    def discard_all(self, block_hashes: Sequence[bytes]) -> None:
        for block_hash in block_hashes:
            if self._live.pop(block_hash, None) is None:
                self._unprotected.pop(block_hash, None)

    def discard(self, block_hash: bytes) -> None:
        (self._live if block_hash in self._branch_counts else self._unprotected).pop(
            block_hash, None
        )

    def touch(
        self,
        block_hashes: Sequence[bytes],
        session: bytes = b"",
        absent_count: int = 0,
        added: Sequence[bytes] = (),
    ) -> None:
        """Use those blocks of a sequence that are here, and make it its session's live branch.

        An empty sequence ends the session. Its first `absent_count` blocks are known not to be
        here, which saves looking. `added` are those of its blocks that come now, last one first.
        """
        if session:
            self._move_branch(session, block_hashes)
        # Backwards, since a block is of no use without those before it.
        for block_hash in reversed(block_hashes[absent_count:]):
            if block_hash in self._live or block_hash in self._unprotected:
                self.use(block_hash)
        self.add_all(added)
        if session and block_hashes:
            self._branches[session] = _Branch(tuple(block_hashes), self._now)
            self._branch_blocks += len(block_hashes)
            self._forget_oldest_sessions()

    def touch_snapshots(self, block_hashes: Sequence[bytes], session: bytes) -> None:
        """Like `touch`, for the blocks of a session's latest snapshots, which are no chain.

        Its earlier ones are evicted first, although the turn that replaces them has just used one.
        """
        if block_hashes and (old := self._branches.get(session)):
            self._branches[session] = _Branch(old.block_hashes, self._now)
            self._move_branch(session, ())
        self.touch(block_hashes, session)

    def pop(self) -> bytes:
        """Remove and return the next block to evict. There must be one."""
        return (self._live if self._is_live_next() else self._unprotected).popitem(last=False)[0]

    def _forget_oldest_sessions(self) -> None:
        most = max(self._max_branch_blocks, _BRANCH_BLOCKS_PER_BLOCK * len(self))
        self._max_branch_blocks = most  # never lowered: a pool lists few blocks while pinned
        while self._branch_blocks + _SESSION_BLOCKS * len(self._branches) > most:
            self._move_branch(next(iter(self._branches)), ())

    def _is_live_next(self) -> bool:
        if not self._live or not self._unprotected:
            return bool(self._live)
        live_age, unprotected_age = (
            self._now - next(iter(q.values())) for q in (self._live, self._unprotected)
        )
        if len(self._unprotected) < self._unprotected_share * len(self):
            return live_age > unprotected_age
        # The length is added so that a block does not win merely by having been used a moment ago.
        return live_age > LIVE_ADVANTAGE * (unprotected_age + len(self))

    def _move_branch(self, session: bytes, block_hashes: Sequence[bytes]) -> None:
        old = self._branches.pop(session, None) or _Branch((), 0)
        self._branch_blocks -= len(old.block_hashes)
        # Hashes are chained, so once two sequences differ they differ to the end.
        both = range(min(len(old.block_hashes), len(block_hashes)))
        fork = bisect_left(
            both, True, key=lambda block: old.block_hashes[block] != block_hashes[block]
        )
        counts = self._branch_counts
        for block_hash in old.block_hashes[fork:]:
            if count := counts.pop(block_hash) - 1:
                counts[block_hash] = count
            else:
                self._release(block_hash, old.touched_at)
        counts.update(added := block_hashes[fork:])
        for block_hash in filter(self._unprotected.__contains__, added):
            self._live[block_hash] = self._unprotected.pop(block_hash)

    def _release(self, block_hash: bytes, touched_at: int) -> None:
        if (used := self._live.pop(block_hash, None)) is None:
            return
        if used > touched_at:  # somebody else has wanted it since
            self.use(block_hash)
        else:
            self._unprotected[block_hash] = _RELEASED
            self._unprotected.move_to_end(block_hash, last=False)
