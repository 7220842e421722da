"""How the workers of one host share its cores."""

import subprocess
import sys

import pytest

from staffel_kernels.cpu import CpuKernels
from staffel_services.worker.loading.core_board import CoreBoard, CoreLender


@pytest.fixture
def path(tmp_path):
    (tmp_path / "cores").write_bytes(bytes(8))
    return tmp_path / "cores"


def neighbour(path, is_busy, is_prefill=False):
    """Set the other flag from a process of its own, which then ends."""
    code = f"from {CoreBoard.__module__} import *; CoreBoard(Path({str(path)!r}), {is_prefill})"
    subprocess.run([sys.executable, "-c", code + ".set_busy(True)" * is_busy], check=True)


def loans(board, steps, inter_token_seconds=1.0):
    """For each step, the time for which a decode worker's cores are then free."""
    slept = []

    def sleep(seconds):
        slept[-1] = 0 if board.flags[0] else seconds

    lender = CoreLender(board, inter_token_seconds, sleep)
    for seconds in steps:
        board.set_busy(True)
        slept.append(0)
        lender.after_step(seconds)
    return slept


def test_busy_workers_split_the_cores_and_a_successor_clears_a_dead_ones_flag(path):
    board, kernels = CoreBoard(path), CpuKernels(thread_count=6)
    kernels.share_cores(board.flags)
    board.set_busy(True)
    counts = [kernels.thread_count]
    for is_busy in True, False:
        neighbour(path, is_busy)
        counts.append(kernels.thread_count)
    assert counts == [6, 3, 6]


@pytest.mark.parametrize(
    ("is_busy", "is_prefill", "loan"), [(True, True, 0.0105), (False, True, 0), (True, False, 0)]
)
def test_decode_lends_its_cores_only_to_a_busy_prefill_worker(path, is_busy, is_prefill, loan):
    board = CoreBoard(path)
    neighbour(path, is_busy, is_prefill)
    assert loans(board, [0.03] * 50)[-1] == pytest.approx(loan, abs=1e-5)


def test_a_loan_evens_out_the_latency_and_never_passes_the_target(path):
    board = CoreBoard(path)
    neighbour(path, is_busy=True, is_prefill=True)
    usual = [0.03] * 50
    assert loans(board, [*usual, 0.05])[-1] == 0
    assert loans(board, [*usual, 0.027])[-1] > loans(board, usual)[-1]
    assert loans(board, [*usual, 0.002])[-1] == pytest.approx(0.002)
    assert loans(board, usual, inter_token_seconds=0.032)[-1] == pytest.approx(0.002)
    assert loans(board, usual, inter_token_seconds=0.02)[-1] == 0
