"""Chooses the snapshots that are protected for a session, as its live branch is.

A turn's snapshots replace those of the turn before, with two exceptions:

- The root, where the session's first prompt left what was cached. That is usually the end of a
  system prompt, from which other sessions start too.
- The anchor, at the end of the last prompt that did not continue the answer before it. Templates
  keep reasoning during a loop of tool calls, and drop it all when the user speaks again. That
  prompt then branches off where the loop began.
"""

from collections import OrderedDict
from dataclasses import dataclass

from staffel_engine.scheduler.bounded_pages import BoundedPages
from staffel_engine.scheduler.sequence import Sequence


@dataclass(frozen=True, slots=True)
class _Turn:
    end: int  # in blocks
    last_hash: bytes
    root: list[bytes]
    anchor: list[bytes]


class SessionSnapshots:
    def __init__(self, max_sessions: int) -> None:
        self._max_sessions = max_sessions
        self._turns: OrderedDict[bytes, _Turn] = OrderedDict()  # each session's last, oldest first

    def end_turn(self, sequence: Sequence, pages: BoundedPages, found_blocks: int) -> list[bytes]:
        """Return the blocks to protect, or none if the sequence did not get through its prompt.

        `found_blocks` were cached when it began.
        """
        end, hashes, session = sequence.full_blocks, sequence.block_hashes, sequence.request.session
        if not end or end < min(pages.prompt_points):
            return []
        anchor = pages.snapshot_hashes(min(pages.prompt_points))
        if last := self._turns.pop(session, None):
            is_continued = hashes[last.end - 1 : last.end] == [last.last_hash]
            root, anchor = last.root, last.anchor if is_continued else anchor
        else:
            root = pages.snapshot_hashes(min(found_blocks, end))
        self._turns[session] = _Turn(end, hashes[end - 1], root, anchor)
        if len(self._turns) > self._max_sessions:
            self._turns.popitem(last=False)
        points = sorted({end, *(point for point in pages.prompt_points if point < end)})
        latest = [block_hash for point in points for block_hash in pages.snapshot_hashes(point)]
        return list(dict.fromkeys(root + anchor + latest))

    def forget(self, session: bytes) -> None:
        self._turns.pop(session, None)
