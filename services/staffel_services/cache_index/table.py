"""Maps each block to its locations. A lookup is one probe per block, however many the holders."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, groupby, takewhile

from staffel.internal.v1 import cache_index_pb2 as pb

_SWEEP_KEYS = 10_000


@lru_cache(4096)
def _shared(mask: int) -> int:
    """Intern a mask, so that a lookup does not miss the CPU cache again for each block."""
    return mask


@dataclass(eq=False)
class HolderTier:
    """The blocks in one tier of one holder."""

    location: pb.Location
    number: int  # of its bit in the table's masks
    # A dict of plain values, unlike a set, is never walked by the garbage collector.
    keys: dict[int, None] = field(default_factory=dict)


class BlockTable:
    def __init__(self) -> None:
        self._masks: dict[int, int] = {}  # by key: a bit for each HolderTier that has it
        self._entries: dict[int, HolderTier] = {}  # closed ones too, until they are swept
        self._open_mask = 0
        self._store_mask = 0

    def open(self, location: pb.Location) -> HolderTier:
        number = next(number for number in count() if number not in self._entries)
        entry = self._entries[number] = HolderTier(location, number)
        self._open_mask |= 1 << number
        self._store_mask |= (location.tier != pb.TIER_POOL) << number
        return entry

    def close(self, entry: HolderTier) -> None:
        """Hide a tier's blocks at once. `sweep` frees their memory later."""
        self._open_mask &= ~(1 << entry.number)
        self._store_mask &= self._open_mask

    def sweep(self) -> Iterator[None]:
        """Free the closed tiers, yielding between small batches."""
        for entry in [h for h in self._entries.values() if not self._open_mask >> h.number & 1]:
            while entry.keys:
                batch = range(min(len(entry.keys), _SWEEP_KEYS))
                self._clear(entry, [entry.keys.popitem()[0] for _ in batch])
                yield
            del self._entries[entry.number]

    def add(self, entry: HolderTier, keys: Iterable[int]) -> None:
        masks, bit = self._masks, 1 << entry.number
        for key in keys:
            entry.keys[key] = None
            masks[key] = _shared(masks.get(key, 0) | bit)

    def remove(self, entry: HolderTier, keys: Iterable[int]) -> None:
        self._clear(entry, [key for key in keys if entry.keys.pop(key, 0) is None])

    def is_held(self, key: int) -> bool:
        return bool(self._masks.get(key, 0) & self._open_mask)

    def is_stored(self, key: int) -> bool:
        """Whether a store has the block, so that any worker can load it."""
        return bool(self._masks.get(key, 0) & self._store_mask)

    def look_up(self, keys: Sequence[int], with_gaps: bool = False) -> pb.LookupResponse:
        response = pb.LookupResponse()
        listed: dict[int, int] = {}
        masks = map(self._masks.get, keys)
        for found, run in groupby(masks if with_gaps else takewhile(bool, masks)):
            if not (mask := (found or 0) & self._open_mask) and not with_gaps:
                break
            numbers = [number for number in range(mask.bit_length()) if mask >> number & 1]
            locations = [listed.setdefault(number, len(listed)) for number in numbers]
            response.runs.add(block_count=len(list(run)), locations=locations)
        response.locations.extend(self._entries[number].location for number in listed)
        return response

    def _clear(self, entry: HolderTier, keys: Iterable[int]) -> None:
        masks, others = self._masks, ~(1 << entry.number)
        for key in keys:
            if mask := masks[key] & others:
                masks[key] = _shared(mask)
            else:
                del masks[key]
