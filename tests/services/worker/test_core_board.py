"""How the workers of one host share its cores."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from staffel_kernels.cpu import CpuKernels
from staffel_services.worker.loading.core_board import CoreBoard, CoreLender, yield_to_streams

USUAL = [0.03] * 20


@pytest.fixture(scope="module")
def make_board(tmp_path_factory):
    def make():
        (path := tmp_path_factory.mktemp("board") / "cores").write_bytes(bytes(8))
        return path, CoreBoard(path)

    return make


@contextmanager
def neighbour(path, is_busy, is_prefill=False):
    """Set the other flag from a process of its own, which is killed at the end."""
    code = (
        f"from {CoreBoard.__module__} import *\n"
        f"board = CoreBoard(Path({str(path)!r}), {is_prefill})\n"
        f"board.set_busy({is_busy}); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        assert process.stdout.readline()
        yield
        process.kill()


@pytest.fixture(scope="module")
def beside_prefill(make_board):
    path, board = make_board()
    with neighbour(path, is_busy=True, is_prefill=True):
        yield board


def last_loan(board, steps, inter_token_seconds=1.0, between=0.0):
    """The time for which a decode worker's cores are free after the last of these steps."""
    now = 0.0

    def sleep(seconds):
        nonlocal now, loan
        now += seconds
        loan = 0 if board.flags[0] else seconds

    lender = CoreLender(board, inter_token_seconds, sleep, lambda: now)
    for seconds in steps:
        board.set_busy(True)
        now, loan = now + between + seconds, 0.0
        lender.after_step(seconds)
    return round(loan, 6)


def test_busy_workers_split_the_cores_until_one_is_killed(make_board):
    (path, board), kernels = make_board(), CpuKernels(thread_count=6)
    kernels.share_cores(board.flags)
    with neighbour(path, is_busy=True, is_prefill=True):
        board.set_busy(True)
        assert (kernels.thread_count, board.is_prefill_busy) == (3, True)
    board.set_busy(True)
    assert (kernels.thread_count, board.is_prefill_busy) == (6, False)


def test_a_successor_takes_over_and_clears_a_dead_workers_flag(make_board):
    path, board = make_board()
    for is_busy in True, False:
        with neighbour(path, is_busy):
            assert bool(board.flags[1]) == is_busy


@pytest.mark.parametrize(("is_busy", "is_prefill"), [(False, True), (True, False)])
def test_decode_lends_its_cores_only_to_a_busy_prefill_worker(make_board, is_busy, is_prefill):
    path, board = make_board()
    with neighbour(path, is_busy, is_prefill):
        assert last_loan(board, USUAL) == 0


def test_a_loan_evens_out_the_latency(beside_prefill):
    assert last_loan(beside_prefill, USUAL) == 0.009
    assert last_loan(beside_prefill, [*USUAL, 0.027]) == 0.012
    assert last_loan(beside_prefill, [*USUAL, 0.05]) == 0
    assert last_loan(beside_prefill, USUAL, between=0.004) == 0.005


def test_a_slow_step_does_not_delay_later_tokens(beside_prefill):
    assert last_loan(beside_prefill, [*USUAL, 0.09, 0.03]) == 0.009


def test_a_loan_is_bounded_by_its_step_and_by_the_target(beside_prefill):
    assert last_loan(beside_prefill, [*USUAL, 0.002]) == 0.0012
    assert last_loan(beside_prefill, USUAL, inter_token_seconds=0.032) == 0.002
    assert last_loan(beside_prefill, USUAL, inter_token_seconds=0.02) == 0


def scheduling():
    """This thread's niceness, and its time slice if Linux lets threads choose one and shows it."""
    version, stats = re.findall(r"\d+", os.uname().release), Path("/proc/thread-self/sched")
    has_slices = [*map(int, version[:2])] >= [6, 12] and stats.exists()
    return os.nice(0), has_slices and int(re.search(r"se.slice\s*:\s*(\d+)", stats.read_text())[1])


def test_a_prefill_workers_threads_inherit_its_niceness_and_long_time_slice():
    def start_worker():
        yield_to_streams()
        with ThreadPoolExecutor(1) as engine:
            return engine.submit(scheduling).result()

    niceness, time_slice = scheduling()
    with ThreadPoolExecutor(1) as main:
        seen = main.submit(start_worker).result()
    assert seen == (min(niceness + 5, 19), time_slice and 12_000_000)
