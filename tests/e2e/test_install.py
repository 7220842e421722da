"""Staffel serves when it is installed outside the checkout, with and without a compiler."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.checkpoints import SMOLLM2
from tests.support.mesh import ROOT, Mesh

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

INSTALL = "install", "--quiet", "--no-compile"


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, **options)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, as a git repository with nothing built in it."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in run(*listing, cwd=ROOT, capture_output=True, text=True).stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (["init", "-q"], ["add", "-A"], [*author, "commit", "-qm", "Test"]):
        run("git", *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", *INSTALL, f"torch=={version('torch').partition('+')[0]}")
    return folder / "bin"


def install(venv, *requirements, env=None):
    run(venv / "pip", "uninstall", "--quiet", "--yes", "staffel")
    run(venv / "pip", *INSTALL, "--no-cache-dir", *requirements, env=env)


def serve(venv, folder):
    """Returns what `staffel up` printed."""
    with Mesh(folder, SMOLLM2, command=[venv / "staffel"], cwd=folder) as mesh:
        with mesh.counting() as grown:
            answer = mesh.chat("Answer briefly. " * 100 + "What is the capital of France?", 20)
        assert "Paris" in answer.text
        assert grown["decode", "fetched_tokens"] > 300
        assert str(venv) in mesh.child("decode").cmdline()[0]
        return mesh.output


def test_from_a_wheel_built_from_the_sdist(venv, repository, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=repository)
    # Less optimisation halves the time. `make test` builds with the usual flags.
    env = os.environ | {"CC": """sh -c 'cc "$@" -O1' cc"""}
    wheel = "wheel", "--quiet", "--no-deps", "-w", tmp_path
    run(venv / "pip", *wheel, *tmp_path.glob("*.tar.gz"), env=env)
    install(venv, *tmp_path.glob("*.whl"))
    assert "slow" not in serve(venv, tmp_path)


def test_from_git_without_a_compiler_and_with_the_oldest_grpcio(venv, repository, tmp_path):
    oldest, env = ("grpcio==1.71.0", "protobuf==5.29.0"), os.environ | {"CC": "no-such-compiler"}
    install(venv, f"git+{repository.as_uri()}", *oldest, env=env)
    assert "slow" in serve(venv, tmp_path)
