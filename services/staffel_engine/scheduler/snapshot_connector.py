"""The KV connector's part for the bounded group: finds, fetches and saves snapshots.

A sequence first gathers the full group's blocks. It then resumes from the last snapshot within
them, which is in the pool or is fetched into it. The tokens after that are computed again, but the
blocks that it has for them are left as they are.
"""

from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from math import inf

from staffel_engine.contracts.messages import PrefillOnly
from staffel_engine.contracts.step import Capacity
from staffel_engine.contracts.store import (
    MAX_SAVE_BLOCKS,
    Fetch,
    Fetched,
    Probe,
    Save,
    StoreCall,
    Touch,
)
from staffel_engine.kv.block_hash import BLOCK_TOKENS
from staffel_engine.kv.snapshots import BOUNDED_GROUP, snapshot_blocks
from staffel_engine.scheduler.block_pool import BlockPool
from staffel_engine.scheduler.bounded_pages import BoundedPages
from staffel_engine.scheduler.cost_model import StepCostModel
from staffel_engine.scheduler.sequence import Sequence
from staffel_engine.scheduler.session_snapshots import SessionSnapshots

_FETCH_ATTEMPTS = 2  # after these, what is left is computed
_DECODE_SAVE_BLOCKS = 16


@dataclass(slots=True)
class _Search:
    """How far one sequence has come in its search for a snapshot."""

    scanned_blocks: int = 0  # the pool has been searched up to here
    restored_blocks: int = 0
    found_blocks: int = 0  # of the full group, that it held when the search ended
    is_handed_off: bool = False  # the last snapshot of a prefill-only request has been sent
    is_busy: bool = False  # a probe or a fetch is in flight
    stored: frozenset[bytes] | None = None  # what the probe found
    attempts: int = 0
    wanted_blocks: int = 0  # the snapshot that is being fetched
    staged_pages: list[int] = field(default_factory=list)  # and all of its pages


def _pages_of(sequence: Sequence) -> BoundedPages:
    assert sequence.bounded is not None
    return sequence.bounded


class SnapshotConnector:
    """It owns the bounded group's pool. A copy holds references of its own to its pages."""

    def __init__(
        self, capacity: Capacity, cost_model: StepCostModel, call: Callable[[StoreCall], None]
    ) -> None:
        assert capacity.bounded
        self.group, self.pool = capacity.bounded, BlockPool(capacity.bounded_page_count)
        self._cost_model, self._call = cost_model, call
        self._searches: dict[Sequence, _Search] = {}
        self._being_fetched: set[bytes] = set()  # the first block of each fetch in flight
        needed = self.group.min_pages(capacity.max_sequences, capacity.step_tokens)
        self._spare_pages = capacity.bounded_page_count - needed
        self._saving_pages = 0
        self._slot_count, self._running = capacity.max_sequences, set[Sequence]()
        self._sessions = SessionSnapshots(capacity.bounded_page_count)

    def start_over(self, sequence: Sequence) -> None:
        """Begin a sequence's search, or let it look again."""
        search = self._searches.setdefault(sequence, _Search())
        search.scanned_blocks, search.stored, search.attempts = 0, None, 0

    def remove(self, sequence: Sequence) -> None:
        del self._searches[sequence]

    def start(self, sequence: Sequence) -> None:
        """Note that a sequence has been admitted."""
        self._running.add(sequence)
        is_prefill_only = isinstance(sequence.request.goal, PrefillOnly)
        _pages_of(sequence).open(len(sequence.tokens) + is_prefill_only)

    def stop(self, sequence: Sequence) -> None:
        """Note that it has ended or was preempted, and cache its last snapshot."""
        self._running.remove(sequence)
        _pages_of(sequence).keep_last()

    def is_busy(self, sequence: Sequence) -> bool:
        return self._searches[sequence].is_busy

    def reuse_cached(self, sequence: Sequence, limit: int) -> None:
        """Resume from the pool's last snapshot within the sequence's blocks, up to `limit`."""
        search, pages = self._searches[sequence], _pages_of(sequence)
        if (limit := min(limit, sequence.held_blocks)) <= sequence.full_blocks:
            return
        pages.branch_point = sequence.held_blocks
        self._restore(sequence, pages.find(max(sequence.full_blocks, search.scanned_blocks), limit))
        search.scanned_blocks = limit
        # Another sequence may since have made the snapshot that this one would make next.
        while (point := pages.next_point) <= limit and pages.find(point - 1, point):
            self._restore(sequence, point)

    def find_stored(self, sequence: Sequence) -> bool:
        """Look for a later snapshot in the stores. False while the sequence has to wait for it."""
        search, pages = self._searches[sequence], _pages_of(sequence)
        full, held = sequence.full_blocks, sequence.held_blocks
        if search.stored is None and held > full:
            blocks = range(snapshot_blocks(full + 1, self.group.depth).start, held)
            self._begin(
                sequence, Probe(sequence.id, (*map(pages.hash_of, blocks),), sequence.tenant)
            )
            return False
        stored = search.stored if search.attempts < _FETCH_ATTEMPTS else None
        if stored and (point := pages.find(full, held, stored)):
            block_seconds = self._cost_model.block_seconds((full + point) * BLOCK_TOKENS // 2)
            return self.fetch(sequence, point, (point - full) * block_seconds)
        search.stored, search.found_blocks = frozenset(), search.found_blocks or held
        return True

    def fetch(self, sequence: Sequence, point: int, seconds: float = inf, node: str = "") -> bool:
        """Fetch a snapshot that saves so many seconds. True if the pool turns out to have it."""
        search, pages, pool = self._searches[sequence], _pages_of(sequence), self.pool
        hashes = pages.snapshot_hashes(point)
        if not (missing := [block_hash for block_hash in hashes if block_hash not in pool]):
            self._restore(sequence, point)
            return True
        pooled = [block_hash for block_hash in hashes if block_hash in pool]
        needed = len(hashes) - pool.count_pinned(pool.find(pooled))
        if missing[0] in self._being_fetched or needed > pool.available:
            return False
        shared, new = pool.share(pooled), [pool.allocate() for _ in missing]
        search.wanted_blocks, search.staged_pages = point, shared + new
        self._being_fetched.add(missing[0])
        fetch = Fetch(
            *(sequence.id, sequence.request.trace_context, 0, tuple(missing), tuple(new)),
            compute_seconds=seconds / len(missing),
            likely_node=node,
            tenant=sequence.tenant,
            group=BOUNDED_GROUP,
        )
        self._begin(sequence, fetch)
        return False

    def apply_probe(self, sequence: Sequence, stored: frozenset[bytes]) -> None:
        self._finish(sequence).stored = stored

    def apply_fetch(self, sequence: Sequence, fetch: Fetch, fetched: Fetched) -> None:
        search, count = self._finish(sequence), len(fetched.tiers)
        self._being_fetched.remove(fetch.block_hashes[0])
        for block_hash, page in zip(fetch.block_hashes[:count], fetch.pages, strict=False):
            if block_hash not in self.pool:
                self.pool.register(page, block_hash)
        if count < len(fetch.pages):
            search.attempts += 1
            search.stored = (search.stored or frozenset()) - {fetch.block_hashes[count]}
        elif sequence in self._running and not sequence.ended:
            self._restore(sequence, search.wanted_blocks)
        self.pool.release(search.staged_pages)

    def save_new(self, sequence: Sequence) -> None:
        """Save the sequence's new snapshots, newest first, as far as they may pin pages."""
        search, pages, depth = self._searches[sequence], _pages_of(sequence), self.group.depth
        is_complete = sequence.full_blocks == sequence.reusable_blocks
        if (
            isinstance(sequence.request.goal, PrefillOnly)
            and is_complete
            and not search.is_handed_off
        ):
            # A decode worker waits for all of this one, whatever the store was given before.
            search.is_handed_off, blocks = True, snapshot_blocks(sequence.full_blocks, depth)
            pages.unsaved = [block for block in pages.unsaved if block < blocks.start]
            self._save(sequence, blocks)
        is_urgent = sequence.ended or not sequence.is_decoding
        if len(pages.unsaved) < (1 if is_urgent else min(depth, _DECODE_SAVE_BLOCKS)):
            return
        if (count := min(len(pages.unsaved), self._room_to_save())) >= min(
            len(pages.unsaved), depth
        ):
            self._save(sequence, pages.unsaved[-count:])
            del pages.unsaved[-count:]

    def save_lost(self, sequence: Sequence) -> None:
        """Save the snapshot that the sequence resumed from, if this node's store lacks it.

        One from a session's last turn has just been superseded, and is left to be evicted.
        """
        blocks = snapshot_blocks(self._searches[sequence].restored_blocks, self.group.depth)
        has_room = 0 < len(blocks) <= self._room_to_save()
        if has_room and not self.pool.is_live(_pages_of(sequence).hash_of(blocks[-1])):
            self._save(sequence, blocks, only_if_lost=True)

    def apply_save(self, sequence: Sequence, save: Save) -> None:
        sequence.copies_in_flight -= 1
        self._saving_pages -= len(save.pages)
        self.pool.release(save.pages)

    def close(self, sequence: Sequence) -> None:
        """Free a stopped sequence's pages. An ended one's last snapshots become its session's."""
        pages, session = _pages_of(sequence), sequence.request.session
        pages.close()
        if not (sequence.ended and session):
            return
        if hashes := self._sessions.end_turn(
            sequence, pages, self._searches[sequence].found_blocks
        ):
            self.pool.touch_snapshots(hashes, session)
            if not isinstance(sequence.request.goal, PrefillOnly):  # decode sees the whole turn
                self._touch_store(hashes, session, sequence.tenant)

    def end_session(self, session: bytes, tenant: str | None) -> None:
        self._sessions.forget(session)
        self.pool.touch_snapshots([], session)
        self._touch_store([], session, tenant)

    def _touch_store(self, block_hashes: list[bytes], session: bytes, tenant: str | None) -> None:
        # There both groups' blocks are in one order, so each has a session of its own.
        self._call(Touch(tuple(block_hashes), session + b"/snapshots", tenant, are_snapshots=True))

    def _restore(self, sequence: Sequence, point: int) -> None:
        if not point:
            return
        pages = _pages_of(sequence)
        pages.restore(point)
        sequence.skip_to(point)
        self._searches[sequence].restored_blocks = point

    def _room_to_save(self) -> int:
        """How many more pages saves may pin: the spare ones, and half of the free slots' share.

        One snapshot may always be on its way.
        """
        borrowed = (self._slot_count - len(self._running)) * self.group.sequence_pages // 2
        return max(self._spare_pages + borrowed, self.group.depth) - self._saving_pages

    def _save(self, sequence: Sequence, blocks: Items[int], only_if_lost: bool = False) -> None:
        """Save those of the blocks that the pool still has."""
        pooled = tuple(filter(self.pool.__contains__, map(_pages_of(sequence).hash_of, blocks)))
        for first in range(0, len(pooled), MAX_SAVE_BLOCKS):
            hashes = pooled[first : first + MAX_SAVE_BLOCKS]
            head = (
                sequence.id,
                sequence.request.trace_context,
                0,
                hashes,
                (*self.pool.share(hashes),),
            )
            self._call(Save(*head, only_if_lost, tenant=sequence.tenant, group=BOUNDED_GROUP))
            sequence.copies_in_flight += 1
        self._saving_pages += len(pooled)

    def _begin(self, sequence: Sequence, call: Probe | Fetch) -> None:
        self._searches[sequence].is_busy = True
        sequence.copies_in_flight += 1
        self._call(call)

    def _finish(self, sequence: Sequence) -> _Search:
        search = self._searches[sequence]
        search.is_busy = False
        sequence.copies_in_flight -= 1
        return search
