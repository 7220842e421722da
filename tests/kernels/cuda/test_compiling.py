"""Every kernel compiles for real GPUs, at the shapes of real models."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from staffel_kernels import cuda
from tests.kernels.cuda.compiling import SHARED_BYTES

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

MATMULS = {"_attend", "_matmul", "_grouped_matmul", "_scan_blocks", "_score_keys"}
SMALL_MATMULS = {"_shrink", "_expand"}  # their tiles have too few rows for a warpgroup


def launched_kernels():
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    return set(re.findall(r"launch\(\s*(_\w+),", source))


def compiled(cache_folder, capability, *arguments):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache_folder)}
    env["TRITON_DISABLE_LINE_INFO"] = "1"  # which only costs time here
    command = [sys.executable, "-m", "tests.kernels.cuda.compiling", str(capability), *arguments]
    printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    kernels = [json.loads(line) for line in printed.splitlines()]
    for kernel in kernels:
        assert kernel["cubin_bytes"] > 0
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        assert bool(kernel["tensor_cores"]) == (kernel["name"] in MATMULS | SMALL_MATMULS), kernel
    return kernels


def test_every_kernel_compiles_for_an_h100(tmp_path):
    kernels = compiled(tmp_path, 90)
    assert {kernel["name"] for kernel in kernels} == launched_kernels()
    in_fp8 = {kernel["name"] for kernel in kernels if kernel["multiplies_fp8"]}
    assert in_fp8 == {"_matmul", "_grouped_matmul"}
    unpacking = {kernel["name"] for kernel in kernels if kernel.get("packed")}
    assert unpacking >= {"_matmul", "_grouped_matmul", "_look_up"}
    assert {kernel["name"] for kernel in kernels if "wgmma" in kernel["tensor_cores"]} == MATMULS


def test_the_widest_heads_and_quantised_layers_compile_for_an_a100(tmp_path):
    """It has less shared memory, and no FP8."""
    kernels = compiled(tmp_path, 80, "layers")
    assert {kernel["name"] for kernel in kernels} >= MATMULS
    assert not any(each["multiplies_fp8"] or "wgmma" in each["tensor_cores"] for each in kernels)
