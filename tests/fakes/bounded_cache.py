"""The fake runner's sliding window or recurrent state. It holds the same rolling hashes."""

import numpy as np

from staffel_engine.kv.block_hash import BLOCK_TOKENS
from staffel_engine.kv.snapshots import BOUNDED_GROUP
from staffel_kernels.interface.blocks import DirectCopier
from staffel_kernels.interface.shapes import NO_PAGE, ROLLBACK_TOKENS

_BYTES = BLOCK_TOKENS * 8


class FakeBoundedCache:
    def __init__(self, capacity, padding):
        self.blocks = DirectCopier(_BYTES + padding, self._read_block, self._write_block)
        self._group = capacity.bounded
        self._pages = np.full((capacity.bounded_page_count, BLOCK_TOKENS), -1, np.int64)
        self._last_chunks = {}  # by batch slot

    def fault(self, chunk, expected):
        """1 if anything that real layers would read differs from the full group's hash, else 0."""
        table, block = chunk.slot.tables[BOUNDED_GROUP], chunk.start // BLOCK_TOKENS
        if self._group.is_recurrent:
            self._check_recent_tokens(chunk)
            positions = [block * BLOCK_TOKENS - 1] if block else []
        else:
            positions = range(max(0, chunk.start - self._group.depth * BLOCK_TOKENS), chunk.start)
        pages = [table[position // BLOCK_TOKENS] for position in positions]
        assert NO_PAGE not in pages
        pairs = zip(pages, positions, strict=True)
        return any(self._pages[page, at % BLOCK_TOKENS] != expected(at) for page, at in pairs)

    def write(self, chunk, position, state):
        block, offset = divmod(position, BLOCK_TOKENS)
        if self._group.is_recurrent and offset < BLOCK_TOKENS - 1:
            return
        if (page := chunk.slot.tables[BOUNDED_GROUP][block]) == NO_PAGE:
            assert self._group.is_recurrent
            assert position + BLOCK_TOKENS < chunk.end
        else:
            self._pages[page, offset] = state

    def _check_recent_tokens(self, chunk):
        number = chunk.slot.joined.slot
        if chunk.start % BLOCK_TOKENS:
            last = self._last_chunks[number]
            assert last.slot is chunk.slot
            assert max(last.start, last.end - ROLLBACK_TOKENS) <= chunk.start <= last.end
        self._last_chunks[number] = chunk

    def _read_block(self, page, block):
        block[-_BYTES:] = self._pages[page].tobytes()

    def _write_block(self, page, block):
        self._pages[page] = np.frombuffer(block[-_BYTES:], np.int64)
