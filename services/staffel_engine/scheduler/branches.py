"""Finds where prompts that are prefilled together branch, so that one snapshot serves them all."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice

from staffel_engine.kv.block_hash import BLOCK_TOKENS
from staffel_engine.scheduler.sequence import Sequence

_MAX_COMPARED = 8  # the earliest admitted, of which one is likely to get there first


def mark_branches(newcomer: Sequence, running: Iterable[Sequence]) -> None:
    """Make the end of each prefix that is still to be computed, and is shared, a snapshot point."""
    ours = newcomer.block_hashes[: newcomer.reusable_blocks]

    def shares_next_block(other: Sequence) -> bool:
        block = max(other.planned // BLOCK_TOKENS, newcomer.full_blocks)
        return (
            block < min(len(ours), other.reusable_blocks)
            and other.block_hashes[block] == ours[block]
        )

    prefills = (other for other in running if not other.is_decoding and other is not newcomer)
    for other in islice(filter(shares_next_block, prefills), _MAX_COMPARED):
        point = _shared_blocks(ours, other.block_hashes)
        for sequence in (newcomer, other):
            assert sequence.bounded is not None
            sequence.bounded.add_point(point)


def _shared_blocks(ours: list[bytes], theirs: list[bytes]) -> int:
    # Hashes are chained, so once two sequences differ they differ to the end.
    both = range(min(len(ours), len(theirs)))
    return bisect_left(both, True, key=lambda block: ours[block] != theirs[block])
