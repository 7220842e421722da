"""A checkpoint without weights, which checks names and shapes and counts what is read."""

import math
from collections import Counter

import torch

from staffel_engine.checkpoint.checkpoint import Checkpoint, _Entry
from staffel_engine.config.families import read_config
from staffel_kernels.reference import ReferenceKernels

DTYPES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.int32: "I32", torch.int64: "I64"}


class MetaCheckpoint(Checkpoint):
    def __init__(self, folder, tensors):
        self.folder, self.config = folder, read_config(folder)
        self._tensors, self._read = tensors, Counter()
        self._entries = {
            n: _Entry(folder, DTYPES[t.dtype], (*t.shape,)) for n, t in tensors.items()
        }

    @property
    def unused(self):
        """The tensors of which fewer values have been read than they have."""
        return {name for name, each in self._tensors.items() if self._read[name] < each.numel()}

    def read(self, name, spans):
        shape, tensor = [len(span) for span in spans], self._tensors[name]
        self._read[name] += math.prod(shape)
        return tensor if shape == list(tensor.shape) else tensor.new_empty(shape)

    def close(self):
        pass


class MetaKernels(ReferenceKernels):
    device = torch.device("meta")
