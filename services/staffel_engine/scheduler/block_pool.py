"""The allocator of paged KV memory, and the prefix cache."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from operator import not_

from staffel_engine.kv.eviction import EvictionOrder


class BlockPool:
    """Reference-counted pages. A page that holds a full block is registered under its hash.

    Registered pages that nobody holds are the prefix cache: they can be shared again until they are
    evicted to make room. A held page counts once, for the tenant that took it first.
    """

    def __init__(self, page_count: int) -> None:
        self.page_count = page_count
        self.pinned_by_tenant: Counter[str] = Counter()
        self._holders = [0] * page_count
        self._tenant_of = [""] * page_count
        self._empty = list(reversed(range(page_count)))
        self._idle = EvictionOrder()
        self._page_of: dict[bytes, int] = {}
        self._hash_of = [b""] * page_count  # empty unless the page is registered
        self._changes: dict[bytes, bool] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def pinned(self) -> int:
        return self.page_count - self.available

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._page_of

    def find(self, block_hashes: Sequence[bytes]) -> list[int]:
        """Return the pages of the leading blocks that are in the pool."""
        pages: list[int] = []
        with suppress(KeyError):
            pages.extend(map(self._page_of.__getitem__, block_hashes))
        return pages

    def count_pinned(self, pages: Sequence[int]) -> int:
        return len(pages) - list(map(self._holders.__getitem__, pages)).count(0)

    def is_live(self, block_hash: bytes) -> bool:
        return self._idle.is_live(block_hash)

    def holder_count(self, page: int) -> int:
        return self._holders[page]

    def allocate(self, tenant: str = "") -> int:
        """Take a page to write in, evicting a cached block if need be. One must be available."""
        if self._empty:
            page = self._empty.pop()
        else:
            block_hash = self._idle.pop()
            page = self._page_of.pop(block_hash)
            self._hash_of[page] = b""
            self._changes[block_hash] = False
        self._holders[page], self._tenant_of[page] = 1, tenant
        self.pinned_by_tenant[tenant] += 1
        return page

    def share(self, block_hashes: Sequence[bytes], tenant: str = "") -> list[int]:
        """Take references to the pages of the leading blocks that are in the pool."""
        pages, holders, idle = self.find(block_hashes), self._holders, []
        for page in pages:
            if not holders[page]:
                self._tenant_of[page] = tenant
                idle.append(page)
            holders[page] += 1
        if idle:
            self.pinned_by_tenant[tenant] += len(idle)
            self._idle.discard_all([self._hash_of[page] for page in idle])
        return pages

    def register(self, page: int, block_hash: bytes) -> None:
        """Record that a held page is now a full block, which the pool did not have."""
        self._page_of[block_hash] = page
        self._hash_of[page] = block_hash
        self._changes[block_hash] = True

    def release(self, pages: Sequence[int]) -> None:
        self._idle.add_all(self._drop(pages))

    def touch(
        self,
        block_hashes: Sequence[bytes],
        session: bytes,
        held_count: int = 0,
        released: Sequence[int] = (),
    ) -> None:
        """`EvictionOrder.touch` a sequence that holds its first `held_count` blocks.

        Pages that it gives up meanwhile go in `released`, so that each is handled only once.
        """
        self._idle.touch(block_hashes, session, held_count, self._drop(released))

    def touch_snapshots(self, block_hashes: Sequence[bytes], session: bytes) -> None:
        self._idle.touch_snapshots(block_hashes, session)

    def take_changes(self) -> dict[bytes, bool]:
        """Return each block that came or went since the last call, and whether it is here now."""
        changes, self._changes = self._changes, {}
        return changes

    def _drop(self, pages: Sequence[int]) -> list[bytes]:
        """Drop a reference to each page, and return the blocks that nobody holds any more."""
        holders, freed = self._holders, []
        # The end of a sequence goes first, since a block is useless without those before it.
        for page in reversed(pages):
            holders[page] -= 1
            if not holders[page]:
                freed.append(page)
        if not freed:
            return []
        self.pinned_by_tenant -= Counter(map(self._tenant_of.__getitem__, freed))
        block_hashes = list(map(self._hash_of.__getitem__, freed))
        self._empty += compress(freed, map(not_, block_hashes))
        return list(filter(None, block_hashes))
