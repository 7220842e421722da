import subprocess
import sys
from pathlib import Path

import pytest
import torch

from staffel_kernels import cpu_library
from staffel_kernels.cpu import CpuKernels, instruction_sets
from staffel_kernels.cpu.library import load_library
from staffel_kernels.reference import ReferenceKernels
from staffel_kernels.selection import select_kernels
from tests.kernels.instruction_sets import NAMES


@pytest.fixture
def no_library(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setattr(cpu_library, "LIBRARY_PATH", tmp_path / "missing.so")
    load_library.cache_clear()


def test_every_instruction_set_that_runs_here_is_tested() -> None:
    assert set(instruction_sets()) <= set(NAMES)


def test_auto_takes_the_native_kernels(caplog: pytest.LogCaptureFixture) -> None:
    assert isinstance(select_kernels("auto", 2), CpuKernels)
    assert torch.get_num_threads() == 1
    assert not caplog.messages


def test_only_a_named_back_end_rounds_its_products() -> None:
    ids = [select_kernels(name, 2).numerics_id for name in ("auto", "cpu", "cpu-int16")]
    assert ids == ["cpu-1", "cpu-1", "cpu-int16-1"]


@pytest.mark.usefixtures("no_library")
def test_auto_falls_back_with_one_warning(caplog: pytest.LogCaptureFixture) -> None:
    assert isinstance(select_kernels("auto", 2), ReferenceKernels)
    assert torch.get_num_threads() == 2
    (message,) = caplog.messages
    assert "slow" in message
    assert "C compiler" in message


@pytest.mark.usefixtures("no_library")
def test_cpu_by_name_does_not_fall_back() -> None:
    with pytest.raises(cpu_library.LibraryNotBuiltError, match="C compiler"):
        select_kernels("cpu", 2)


def test_asking_for_the_library_does_not_import_torch() -> None:
    program = "import sys, staffel_kernels.cpu_library; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
