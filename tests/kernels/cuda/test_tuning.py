"""Tiles are tuned once, within a budget, and every candidate computes the right result."""

from types import SimpleNamespace

import pytest
import torch
from triton.runtime.errors import OutOfResources

from staffel_kernels.cuda import TritonKernels, paged_attention, tiles, tuning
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
    [choice] = {tuner.choose("task", list(SECONDS), lambda each: each) for _ in range(2)}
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


@pytest.mark.full
def test_tuned_kernels_match_the_reference(device, tmp_path, monkeypatch):
    times = iter(range(1000, 0, -1))  # so that no default wins
    monkeypatch.setattr(device, "seconds", lambda work: work() or next(times), raising=False)
    monkeypatch.setattr(device, "name", "a card")
    monkeypatch.setattr(tuning, "_BUDGET_SECONDS", 1e6)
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

    assert_matches_reference(TritonKernels(device, tile_folder=tmp_path), compute)
    assert len(list(tmp_path.iterdir())) == 5


def test_deterministic_kernels_have_one_choice_for_every_batch(device):
    def choices(deterministic):
        launch = TritonKernels(device, deterministic)._launch
        dense = {tile for rows in (1, 100, 4096) for tile in tiles.matmul_tiles(launch, rows)}
        experts = {tile for rows in (1, 50, 500) for tile in tiles.expert_tiles(launch, rows, True)}
        attention = {tiling for each in tiles.attention_tilings(launch, 128) for tiling in each}
        return len(dense), len(experts), len(attention)

    assert choices(True) == (1, 1, 1)
    assert min(choices(False)) > 1
