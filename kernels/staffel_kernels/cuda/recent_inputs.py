"""What the recurrent kernels share: finding a chunk, and the rings of each slot's recent inputs.

A ring is [batch slot, position modulo its length, column].
"""

import triton.language as tl

from staffel_kernels.cuda.launcher import Launcher, jit
from staffel_kernels.interface.batch import Batch, Rows

_SEQUENCE_PROGRAMS = 64


def sequence_programs(launch: Launcher, batch: Batch) -> int:
    """Programs take the sequences in turn, so a graph's padding starts few idle ones."""
    return min(launch.bound(Rows(batch.page_table, batch.sequence_count)), _SEQUENCE_PROGRAMS)


@jit
def find_chunk(
    sequence: tl.tensor, sequence_starts: tl.tensor, positions: tl.tensor, batch_slots: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the chunk's start and end, the row that position 0 would have, and its slot."""
    first_row = tl.load(sequence_starts + sequence)
    start = tl.load(positions + first_row)
    end = start + tl.load(sequence_starts + sequence + 1) - first_row
    slot = tl.load(batch_slots + sequence)
    return start, end, (first_row - start).to(tl.int64), slot.to(tl.int64)


@jit
def keep_recent(
    ring: tl.tensor,  # the slot's
    rows: tl.tensor,  # by position
    start: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
) -> None:
    """Copy some columns of a chunk's last rows into the ring."""
    first = tl.maximum(start, end - LENGTH)
    for offset in range(end - first):
        position = first + offset
        values = tl.load(rows + position.to(tl.int64) * ROW_STRIDE + columns, columns < WIDTH)
        tl.store(ring + position % LENGTH * WIDTH + columns, values, columns < WIDTH)
