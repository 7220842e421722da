"""Runs paged attention for a cache: tunes its tiles, plans each step, and launches each layer."""

from dataclasses import replace
from functools import partial

import torch

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cuda.attention import Operands, attend
from staffel_kernels.cuda.launcher import Launcher
from staffel_kernels.cuda.tiles import ANY_TOKENS, Tiling, attention_tilings, sparse_tiling
from staffel_kernels.cuda.tuning import Work
from staffel_kernels.cuda.work_items import WorkItems
from staffel_kernels.interface.batch import Batch, Rows

# What tuning times, as sequences, new tokens and length.
_DECODE_TRIAL, _PREFILL_TRIAL = (128, 1, 1024), (1, 512, 8192)


class PagedAttention:
    def __init__(self, launch: Launcher, window: int = 0) -> None:
        self._launch, self._window = launch, window
        self._lists: list[WorkItems] = []

    def attend(self, layer: int, operands: Operands, batch: Batch, most_tokens: int) -> None:
        """Attend for the sequences with at most this many new tokens. Layer 0 plans the step."""
        launch, size = self._launch, operands.sizes[2]
        if is_new := not self._lists or self._lists[0].batch is not batch:
            self._lists = [
                self._list_for(self._tuned(candidates, operands, batch), operands, batch)
                for candidates in attention_tilings(launch, size, operands.values is not None)
                if candidates[0].fewest <= len(batch.positions)
            ]
        for work in self._lists:
            if work.tiling.fewest <= launch.bound(operands.out):
                if is_new or layer == 0:
                    work.plan(most_tokens)
                attend(launch, operands, work)

    def _list_for(self, tiling: Tiling, operands: Operands, batch: Batch) -> WorkItems:
        return WorkItems(self._launch, batch, tiling, *operands.sizes, self._window)

    def _tuned(self, candidates: list[Tiling], operands: Operands, batch: Batch) -> Tiling:
        task = (
            "attention",
            operands.sizes,
            operands.keys.stride(),
            operands.keys.dtype,
            self._window,
            candidates[0].fewest,
        )
        trial = partial(self._trial, operands, batch)
        chosen: Tiling = self._launch.tuner.choose(task, lambda: candidates, trial)
        return chosen

    def _trial(self, operands: Operands, real: Batch, tiling: Tiling) -> Work:
        """Attention over whatever the pages hold, for a made-up batch of the real one's shapes."""
        launch, (height, width) = self._launch, real.page_table.shape
        sequences, count, length = _DECODE_TRIAL if tiling.fewest == 1 else _PREFILL_TRIAL
        length = min(length, width * PAGE_TOKENS)
        count = min(count, length, len(real.positions))
        sequences, pages = (
            min(sequences, height, len(real.positions) // count),
            length // PAGE_TOKENS,
        )
        table = torch.zeros(height, width, dtype=torch.int32)
        table[:sequences, :pages] = torch.arange(sequences * pages).view(-1, pages)
        upload = partial(launch.upload, dtype=torch.int32)
        batch = replace(
            real,
            sequence_count=upload(torch.tensor(sequences)),
            positions=upload(torch.arange(length - count, length).repeat(sequences)),
            sequence_starts=upload(torch.arange(sequences + 1) * count),
            page_table=upload(table % len(operands.keys)),
        )
        out = launch.empty(sequences * count, operands.out.values.shape[1])
        operands = replace(operands, out=Rows(out, upload(torch.tensor(len(out)))))
        work = self._list_for(tiling, operands, batch)
        work.plan(ANY_TOKENS)
        return partial(attend, launch, operands, work)


class SparseAttention:
    """Attention over selected slots. Each row is a sequence, and its selection the page table."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._work: WorkItems | None = None

    def attend(self, layer: int, operands: Operands, batch: Batch) -> None:
        """Layer 0 plans the step."""
        if self._work is None or self._work.batch.positions is not batch.positions:
            self._work = self._list_for(operands, batch)
            self._work.plan(1)
        elif layer == 0:
            self._work.plan(1)
        attend(self._launch, operands, self._work)

    def _list_for(self, operands: Operands, batch: Batch) -> WorkItems:
        launch, selected, (_, head_count, size) = self._launch, operands.selected, operands.sizes
        assert selected is not None
        rows = replace(
            batch,
            sequence_count=batch.token_count,
            sequence_starts=launch.upload(torch.arange(len(selected) + 1, dtype=torch.int32)),
            page_table=selected,
        )
        tiling = sparse_tiling(launch, head_count, size)
        return WorkItems(launch, rows, tiling, *operands.sizes, limit=selected.shape[1])
