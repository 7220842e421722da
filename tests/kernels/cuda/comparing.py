"""Runs the same calls on the Triton kernels and on the reference."""

from dataclasses import fields, is_dataclass, replace

import torch
from torch.testing import assert_close

from staffel_kernels.interface.batch import Rows
from staffel_kernels.reference import ReferenceKernels
from tests.kernels.buffers import live, rows_of

REFERENCE = ReferenceKernels()


def noise(*shape):
    """Values that bf16 holds exactly, so that both sides start alike."""
    return torch.randn(shape).bfloat16().float()


def placed(kernels, value):
    """A copy of a tensor, or of a dataclass of them, on the back end's device."""
    if is_dataclass(value):
        names = [field.name for field in fields(value)]
        return replace(value, **{name: placed(kernels, getattr(value, name)) for name in names})
    return None if value is None else value.to(kernels.device, copy=True)


def given(kernels, values, dtype=None):
    rows = rows_of(values)
    return placed(kernels, Rows(rows.values.to(dtype or kernels.dtype), rows.count))


def blank(kernels, count, width, dtype=None):
    return given(kernels, torch.full((count, width), torch.nan), dtype)


def taken(rows):
    return live(rows).float().cpu()


def assert_matches_reference(kernels, compute):
    """Compare with the reference, allowing for bf16's rounding in proportion to each result."""
    for actual, expected in zip(compute(kernels), compute(REFERENCE), strict=True):
        spread = float(expected.std()) if expected.numel() > 1 else 0
        assert_close(actual, expected, atol=0.02 * spread, rtol=0.01)
