"""Runs paged attention for a cache: tunes its tiles, plans each step, and launches each layer."""

from dataclasses import replace
from functools import partial

import torch

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.cuda.attention import Operands, attend
from staffel_kernels.cuda.launcher import Launcher
from staffel_kernels.cuda.tiles import ANY_TOKENS, Tiling, attention_tilings
from staffel_kernels.cuda.tuning import Work
from staffel_kernels.cuda.work_items import WorkItems
from staffel_kernels.interface.batch import Batch, Rows

# What tuning times, as sequences, new tokens and length.
_DECODE_TRIAL, _PREFILL_TRIAL = (128, 1, 1024), (1, 512, 8192)


class PagedAttention:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._lists: list[WorkItems] = []

    def attend(self, layer: int, operands: Operands, batch: Batch, most_tokens: int) -> None:
        """Attend for the sequences with at most this many new tokens. Layer 0 plans the step."""
        launch = self._launch
        if is_new := not self._lists or self._lists[0].batch is not batch:
            self._lists = [
                WorkItems(launch, batch, self._tuned(candidates, operands, batch), *operands.sizes)
                for candidates in attention_tilings(launch, operands.sizes[2])
                if candidates[0].fewest <= len(batch.positions)
            ]
        for work in self._lists:
            if work.tiling.fewest <= launch.bound(operands.out):
                if is_new or layer == 0:
                    work.plan(most_tokens)
                attend(launch, operands, work)

    def _tuned(self, candidates: list[Tiling], operands: Operands, batch: Batch) -> Tiling:
        task = "attention", operands.sizes, operands.keys.stride(), candidates[0].fewest
        return self._launch.tuner.choose(task, candidates, partial(self._trial, operands, batch))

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
        work = WorkItems(launch, batch, tiling, *operands.sizes)
        work.plan(ANY_TOKENS)
        return partial(attend, launch, operands, work)
