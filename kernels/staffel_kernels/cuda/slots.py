"""The persistent batch on the device, and the kernel that lays a step's batch out from it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cuda.launcher import Launcher, jit
from staffel_kernels.interface.batch import Batch
from staffel_kernels.interface.step import PLACEHOLDER, StepInput

_PAGE, _PLACEHOLDER = tl.constexpr(PAGE_TOKENS), tl.constexpr(PLACEHOLDER)
_UPLOADED = "token_count", "sequence_count", "logit_count", "sequence_starts", "logit_rows"


@jit
def _fill_batch(
    token_ids: tl.tensor,
    positions: tl.tensor,
    kv_slots: tl.tensor,
    batch_table: tl.tensor,
    sequence_starts: tl.tensor,
    chunk_slots: tl.tensor,
    chunk_starts: tl.tensor,
    slot_table: tl.tensor,
    last_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one chunk."""
    chunk = tl.program_id(0).to(tl.int64)
    slot, first = tl.load(chunk_slots + chunk).to(tl.int64), tl.load(sequence_starts + chunk)
    count, token_id = tl.load(sequence_starts + chunk + 1) - first, tl.load(token_ids + first)
    is_known = token_id != _PLACEHOLDER
    start = tl.where(is_known, tl.load(chunk_starts + chunk), tl.load(last_tokens + 2 * slot + 1))
    token_id = tl.where(is_known, token_id, tl.load(last_tokens + 2 * slot))
    tl.debug_barrier()  # every thread has to see the placeholder before one replaces it
    tl.store(token_ids + first, token_id)
    pages = slot_table + slot * WIDTH
    for offset in range(0, count, BLOCK):
        rows = offset + tl.arange(0, BLOCK)
        page = tl.load(pages + (start + rows) // _PAGE, rows < count, 0)
        tl.store(positions + first + rows, start + rows, rows < count)
        tl.store(kv_slots + first + rows, page * _PAGE + (start + rows) % _PAGE, rows < count)
    page_count = tl.cdiv(start + count, _PAGE)
    for offset in range(0, page_count, BLOCK):
        places = offset + tl.arange(0, BLOCK)
        page = tl.load(pages + places, places < page_count, 0)
        tl.store(batch_table + chunk * WIDTH + places, page, places < page_count)


@dataclass(frozen=True)
class LogitRows:
    """What the host knows of each row of a step's logits."""

    chunks: NDArray[np.int32]
    slots: NDArray[np.int32]
    draft_counts: NDArray[np.int32]  # its chunk's rows that sample before it; negative if it scores
    sample_counts: NDArray[np.int32]  # of its chunk
    scored_ids: NDArray[np.int32]  # one for each row that scores


class DeviceSlots:
    """Owns the slots' page tables and last tokens, and the batch that the model reads."""

    def __init__(self, launch: Launcher, zeros: Batch) -> None:
        self._launch = launch
        slot_count = len(zeros.page_table)
        # What the host writes in each step is views of one tensor, and so goes up in one copy.
        shapes = {name: getattr(zeros, name).shape for name in (*_UPLOADED, "token_ids")}
        shapes |= dict.fromkeys(("chunk_slots", "chunk_starts"), torch.Size([slot_count]))
        sizes = [shape.numel() for shape in shapes.values()]
        self._host_buffer = torch.zeros(sum(sizes), dtype=torch.int32)
        self._buffer = launch.upload(self._host_buffer)
        self._host = {
            name: part.numpy()
            for name, part in zip(shapes, self._host_buffer.split(sizes), strict=True)
        }
        views = {
            name: part.view(shapes[name])
            for name, part in zip(shapes, self._buffer.split(sizes), strict=True)
        }
        self._chunks = views.pop("chunk_slots"), views.pop("chunk_starts")
        self.batch = replace(
            zeros,
            positions=launch.upload(zeros.positions),
            slots=launch.upload(zeros.slots),
            page_table=launch.upload(zeros.page_table),
            **views,
        )
        self._page_table = launch.upload(zeros.page_table)
        # [slot, its last sampled token or that token's position]
        self.last_tokens = launch.upload(torch.zeros(slot_count, 2, dtype=torch.int32))

    def begin(self, step: StepInput) -> LogitRows:
        """Queue the changes to the page tables, and the filling of the batch."""
        if step.pages:
            entries = torch.from_numpy(np.array([step.page_slots, step.page_indices, step.pages]))
            slots, indices, pages = self._launch.upload(entries)
            self._launch.device.call(lambda: self._set_pages(slots, indices, pages))
        rows = self._write(step)
        self._launch.device.upload(self._buffer, self._host_buffer)
        batch = self.batch
        self._launch(
            _fill_batch,
            (len(step.slots),),
            *(batch.token_ids, batch.positions, batch.slots, batch.page_table),
            *(batch.sequence_starts, *self._chunks, self._page_table, self.last_tokens),
            *(batch.page_table.shape[1], 256),
        )
        return rows

    def _set_pages(self, slots: torch.Tensor, indices: torch.Tensor, pages: torch.Tensor) -> None:
        self._page_table[slots, indices] = pages

    def _write(self, step: StepInput) -> LogitRows:
        slots, sample_counts = np.asarray(step.slots), np.asarray(step.sample_counts)
        logit_counts = sample_counts + np.asarray(step.score_counts)
        ends = np.cumsum(step.token_counts)
        chunks = np.repeat(np.arange(len(slots), dtype=np.int32), logit_counts)
        from_end = np.arange(len(chunks)) - np.cumsum(logit_counts)[chunks]  # -1 for a chunk's last
        host = self._host
        host["token_count"][0] = len(step.token_ids)
        host["sequence_count"][0], host["logit_count"][0] = len(slots), len(chunks)
        host["sequence_starts"][1 : len(slots) + 1] = ends
        host["logit_rows"][: len(chunks)] = ends[chunks] + from_end
        host["token_ids"][: len(step.token_ids)] = step.token_ids
        host["chunk_slots"][: len(slots)] = slots
        host["chunk_starts"][: len(slots)] = step.starts
        sample_counts = sample_counts[chunks]
        draft_counts = (sample_counts + from_end).astype(np.int32)
        scored_ids = np.asarray(step.scored_ids)
        return LogitRows(chunks, slots[chunks], draft_counts, sample_counts, scored_ids)
