"""What a model's layers share: the back end, the batch, the rank's shard and the buffers."""

import torch
from torch import Tensor

from staffel_engine.config.layout import Shard
from staffel_kernels.interface.batch import Batch, Rows
from staffel_kernels.interface.kernels import Kernels


class Workspace:
    def __init__(self, shard: Shard, kernels: Kernels, batch: Batch) -> None:
        self.shard = shard
        self.config = shard.config
        self.kernels = kernels
        self.batch = batch
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def buffer(self, use: str, width: int, dtype: torch.dtype) -> Tensor:
        """Return a [tokens, width] buffer, shared by all layers that ask for this use and width."""
        if (use, width) not in self._buffers:
            shape, device = (len(self.batch.token_ids), width), self.kernels.device
            self._buffers[use, width] = torch.zeros(shape, dtype=dtype, device=device)
        return self._buffers[use, width]

    def rows(self, use: str, width: int) -> Rows:
        return Rows(self.buffer(use, width, self.kernels.dtype), self.batch.token_count)

    def logit_rows(self, width: int, dtype: torch.dtype) -> Rows:
        """Allocate a buffer with a row for each token that is sampled from."""
        shape = len(self.batch.logit_rows), width
        values = torch.empty(shape, dtype=dtype, device=self.kernels.device)
        return Rows(values, self.batch.logit_count)
