"""The causal convolution of recurrent layers.

The first kernel treats the batch's rows as one sequence, which is right for all but each chunk's
first three tokens. The second computes those again, from the inputs that came before the chunk, and
then keeps what later chunks need. One program reads and writes a slot's channel, so none race.
"""

import triton.language as tl
from torch import Tensor

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cuda.activations import activated
from staffel_kernels.cuda.launcher import Launcher, blocks, jit
from staffel_kernels.cuda.recent_inputs import find_chunk, keep_recent, sequence_programs
from staffel_kernels.interface.batch import Batch, Rows
from staffel_kernels.interface.caches import Convolution
from staffel_kernels.interface.shapes import CONV_TAPS, ROLLBACK_TOKENS

RING_TOKENS = ROLLBACK_TOKENS + CONV_TAPS - 1
_PAGE, _RING, _EARLIER = map(tl.constexpr, (PAGE_TOKENS, RING_TOKENS, CONV_TAPS - 1))
_CHANNELS = 1024


@jit
def _convolved(
    inputs: "tuple[tl.tensor, ...]",  # oldest first
    weights: tl.tensor,
    bias: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    total = tl.load(bias + channels, channels < WIDTH, 0.0)
    for tap in tl.static_range(_EARLIER + 1):
        weight = tl.load(weights + tap * WIDTH + channels, channels < WIDTH, 0.0)
        total = tl.fma(inputs[tap], weight, total)
    return activated(total, "silu")


@jit
def _convolve_rows(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) + _EARLIER
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(count):
        own, inside = x + row * WIDTH + channels, channels < WIDTH
        inputs = (
            tl.load(own - 3 * WIDTH, inside, 0.0).to(tl.float32),
            tl.load(own - 2 * WIDTH, inside, 0.0).to(tl.float32),
            tl.load(own - WIDTH, inside, 0.0).to(tl.float32),
            tl.load(own, inside, 0.0).to(tl.float32),
        )
        result = _convolved(inputs, weights, bias, channels, WIDTH)
        tl.store(out + row * WIDTH + channels, result, inside)


@jit
def _input_at(
    position: tl.tensor,
    start: tl.tensor,
    sources: "tuple[tl.tensor, ...]",
    inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load an input from the chunk's rows, the ring, or the snapshot before the chunk's block."""
    rows, ring, history = sources
    block_start = start // _PAGE * _PAGE
    if position >= start:
        x = tl.load(rows + position.to(tl.int64) * WIDTH, inside, 0.0).to(tl.float32)
    elif position >= block_start:
        x = tl.load(ring + position % _RING * WIDTH, inside, 0.0).to(tl.float32)
    else:
        place = history + (position - block_start + _EARLIER) * WIDTH
        x = tl.load(place, inside & (position >= 0), 0.0)
    return x


@jit
def _convolve_edges(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    histories: tl.tensor,
    rings: tl.tensor,
    page_table: tl.tensor,
    sequence_starts: tl.tensor,
    positions: tl.tensor,
    batch_slots: tl.tensor,
    sequence_count: tl.tensor,
    TABLE_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    for sequence in range(tl.program_id(1), tl.load(sequence_count), tl.num_programs(1)):
        start, end, row_0, slot = find_chunk(sequence, sequence_starts, positions, batch_slots)
        pages = page_table + tl.cast(sequence, tl.int64) * TABLE_STRIDE
        before = tl.load(pages + start // _PAGE - 1, start >= _PAGE, 0).to(tl.int64)
        rows, ring = x + row_0 * WIDTH, rings + slot * (_RING * WIDTH)
        sources = rows + channels, ring + channels, histories + before * PAGE_STRIDE + channels

        oldest = _input_at(start - 3, start, sources, inside, WIDTH)
        older = _input_at(start - 2, start, sources, inside, WIDTH)
        old = _input_at(start - 1, start, sources, inside, WIDTH)
        for offset in range(tl.minimum(end - start, _EARLIER)):
            new = _input_at(start + offset, start, sources, inside, WIDTH)
            result = _convolved((oldest, older, old, new), weights, bias, channels, WIDTH)
            tl.store(out + (row_0 + start + offset) * WIDTH + channels, result, inside)
            oldest, older, old = older, old, new

        tl.debug_barrier()
        for passed in range(end // _PAGE - start // _PAGE):
            block = start // _PAGE + passed
            page = tl.load(pages + block).to(tl.int64)
            if page >= 0:
                for tap in tl.static_range(_EARLIER):
                    position = (block + 1) * _PAGE - _EARLIER + tap
                    kept = _input_at(position, start, sources, inside, WIDTH)
                    tl.store(histories + page * PAGE_STRIDE + tap * WIDTH + channels, kept, inside)
        tl.debug_barrier()
        keep_recent(ring, rows, start, end, channels, _RING, WIDTH, WIDTH)


def convolve(
    launch: Launcher,
    out: Rows,
    x: Rows,
    convolution: Convolution,
    histories: Tensor,
    rings: Tensor,
    batch: Batch,
) -> None:
    """`histories` is one layer's part of the pages: [page, CONV_TAPS - 1, channel]."""
    width = x.values.shape[1]
    operands = out.values, x.values, convolution.weights, convolution.bias
    grid = max(0, launch.bound(x) - CONV_TAPS + 1), blocks(width, _CHANNELS)
    launch(_convolve_rows, grid, *operands, x.count, width, _CHANNELS)
    launch(
        _convolve_edges,
        (blocks(width, _CHANNELS), sequence_programs(launch, batch)),
        *(*operands, histories, rings, batch.page_table),
        *(batch.sequence_starts, batch.positions, batch.batch_slots, batch.sequence_count),
        *(batch.page_table.stride(0), histories.stride(0), width, _CHANNELS),
    )
