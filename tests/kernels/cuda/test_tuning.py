"""Tiles are tuned once, within a budget, and every candidate computes the right result."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from triton.runtime.errors import OutOfResources

from staffel_kernels.cuda import TritonKernels, paged_attention, tiles, tuning
from staffel_kernels.cuda.grouped_weights import Form
from staffel_kernels.cuda.tuning import Tuner
from staffel_kernels.interface.shapes import AttentionShape
from staffel_kernels.interface.weights import ExpertWeights, TopK
from tests.kernels.buffers import SPARE_ROWS
from tests.kernels.cuda.attending import Step
from tests.kernels.cuda.comparing import (
    assert_matches_reference,
    blank,
    given,
    noise,
    placed,
    taken,
)
from tests.kernels.quantised import random_quantised

SECONDS = {"default": 3, "too large": None, "quick": 1, "slow": 5}


def tuned(folder, card="H100", compile_seconds=0):
    """Return a new process's choice, and what it timed."""
    timed = []

    def seconds(candidate):
        timed.append(candidate)
        if SECONDS[candidate] is None:
            raise OutOfResources(2, 1, "shared memory")
        return SECONDS[candidate]

    device = SimpleNamespace(name=card, seconds=seconds)
    tuner = Tuner(device, folder, lambda: len(timed) * compile_seconds)
    [choice] = {tuner.choose("task", lambda: list(SECONDS), lambda each: each) for _ in range(2)}
    return choice, len(timed)


def test_the_quickest_is_kept_for_each_card(tmp_path):
    assert tuned(None) == ("default", 0)
    assert [tuned(tmp_path), tuned(tmp_path)] == [("quick", 4), ("quick", 0)]
    [file] = tmp_path.iterdir()
    file.write_bytes(b"\xff")
    assert [tuned(tmp_path), tuned(tmp_path, "A100")] == [("quick", 4)] * 2
    assert tuned(file / "not a folder") == ("quick", 4)


def test_a_start_that_runs_out_of_time_leaves_the_task_to_the_next(tmp_path):
    assert tuned(tmp_path, compile_seconds=25) == ("default", 2)
    assert tuned(tmp_path) == ("quick", 4)


@pytest.fixture
def card(device, monkeypatch):
    times = iter(range(1000, 0, -1))  # so that no default wins
    monkeypatch.setattr(device, "seconds", lambda work: work() or next(times), raising=False)
    monkeypatch.setattr(device, "name", "a card")
    monkeypatch.setattr(tuning, "_BUDGET_SECONDS", 1e6)
    return device


def test_one_row_of_fp8_is_tuned_against_torch_s_matmul_which_pads_it(card, tmp_path):
    weight = replace(random_quantised("fp8 by row", 32, 64), allows_fp8_inputs=True)
    x, results = noise(4, 64), []
    for kernels in (TritonKernels(card, tile_folder=tmp_path), TritonKernels(card)):
        out, rows = blank(kernels, 4, 32), given(kernels, x)
        kernels._launch.bounds = {out.count: 1, rows.count: 1}
        kernels.swiglu(weight, weight).matmul(out, rows)
        results.append(taken(out)[0])
    assert len(list(tmp_path.iterdir())) == 1
    assert_close(*results, atol=0.01, rtol=0.02)


@pytest.mark.full
def test_tuned_kernels_match_the_reference(card, tmp_path, monkeypatch):
    monkeypatch.setattr(paged_attention, "_PREFILL_TRIAL", (1, 17, 32))
    count, step = 270, Step(AttentionShape(2, 2, 1, 16), [range(70, 71), range(3, 21)])
    x, heads, weights = noise(count, 24), noise(2, 9, 12), noise(3, 24, 24) / 4
    shape = count + SPARE_ROWS, 1
    topk = TopK(torch.randint(2, shape, dtype=torch.int32), torch.ones(shape))

    def compute(kernels):
        yield step.attend(kernels, step.cache(kernels))
        kernels.head_matrices(heads).matmul(out := blank(kernels, count, 18), given(kernels, x))
        yield taken(out)
        experts, out = kernels.experts([ExpertWeights(*weights)] * 2), blank(kernels, count, 24)
        experts.forward(out, given(kernels, x), placed(kernels, topk))
        yield taken(out)

    assert_matches_reference(TritonKernels(card, tile_folder=tmp_path), compute)
    assert len(list(tmp_path.iterdir())) == 5


def test_deterministic_kernels_have_one_choice_for_every_batch(device):
    def choices(deterministic):
        launch = TritonKernels(device, deterministic)._launch
        form = Form(1, 4096, 4096)
        dense = {t for rows in (1, 100, 4096) for t in tiles.matmul_tiles(launch, form, rows, True)}
        experts = {t for pairs in (1, 50, 500) for t in tiles.expert_tiles(launch, form, pairs, 1)}
        attention = {tiling for each in tiles.attention_tilings(launch, 128) for tiling in each}
        return len(dense), len(experts), len(attention)

    assert choices(True) == (1, 1, 1)
    assert min(choices(False)) > 1


@pytest.mark.parametrize("has_library", [False, True])
def test_ranks_cannot_choose_different_sums_for_a_router(device, has_library):
    def choices(is_sharded):
        launch = TritonKernels(device, is_sharded=is_sharded)._launch
        return len(tiles.matmul_tiles(launch, Form(1, 384, 7168), 16, has_library))

    assert choices(True) == 1 < choices(False)
