"""How `staffel up` reports a service that cannot start, and what it leaves when it ends."""

import signal
import subprocess

import psutil
import pytest

from tests.support.checkpoints import build_tiny_checkpoint
from tests.support.mesh import COMMAND, Mesh, eventually, free_address
from tests.support.refusals import refusal

pytestmark = pytest.mark.full


@pytest.fixture
def model(tmp_path):
    return build_tiny_checkpoint(tmp_path / "model", shard=True)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_behind(tmp_path, model, number):
    with Mesh.fake(tmp_path, model) as mesh:
        mesh.complete([9] * 500, 1)
        store, children = mesh.store_folder, psutil.Process(mesh.process.pid).children(True)
        assert len(list(store.glob("kv-blocks/*"))) == 31
        mesh.child("cache-index").send_signal(signal.SIGSTOP)
        mesh.process.send_signal(number)
        assert mesh.process.wait(30) == (-number if number == signal.SIGKILL else 0)
        eventually(lambda: all(map(is_gone, children)) and not store.exists(), seconds=5)
    assert "Traceback" not in mesh.output


def test_nothing_is_left_behind_by_a_kill_while_children_are_starting(tmp_path, model):
    command = [*COMMAND, "up", model, "--port=0", f"--state-dir={tmp_path}", "--decode=4"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        while len(launcher.children()) < 3:
            assert launcher.poll() is None
        launcher.kill()

    def survivors():
        processes = psutil.process_iter(["cmdline"])
        return [p for p in processes if str(tmp_path) in " ".join(p.info["cmdline"] or ())]

    eventually(lambda: not survivors(), seconds=5)


def test_the_next_mesh_removes_what_one_killed_with_its_janitor_left(tmp_path, model):
    with Mesh.fake(tmp_path, model) as killed:
        store, launcher = killed.store_folder, psutil.Process(killed.process.pid)
        launcher.suspend()
        children = launcher.children()
        for child in children:
            child.kill()
        eventually(lambda: all(map(is_gone, children)))
        # Once the launcher's lock is gone, another test's mesh may be the next one.
        assert store.exists()
        launcher.kill()
    with Mesh.fake(tmp_path, model):
        assert not store.exists()


def test_flags_override_variables_which_override_the_config_file(tmp_path, model):
    config = tmp_path / "staffel.yaml"
    config.write_text(f"models: [{model}]\nprefill: 0\ndecode: 3\nrouters: 3\nmax-model-len: 100\n")
    env = {"STAFFEL_DECODE": "2", "STAFFEL_ROUTERS": "2"}
    with Mesh.fake(tmp_path, f"--config={config}", "--routers=1", env=env) as mesh:
        assert [len(mesh.status(role)) for role in ("prefill", "decode", "router")] == [0, 2, 1]
        assert mesh.client.models()[0].context_tokens == 100


def test_a_port_is_taken_while_its_mesh_is_still_loading(tmp_path, model):
    port = free_address().split(":")[1]
    flags = [f"--port={port}", f"--state-dir={tmp_path}", "--prefill=0"]
    with subprocess.Popen([*COMMAND, "up", model, *flags], stdout=subprocess.DEVNULL) as first:
        try:
            eventually((tmp_path / "run" / port / "endpoints.json").exists)
            first.send_signal(signal.SIGSTOP)
            assert "already in use" in refusal(tmp_path, "up", model, *flags)
        finally:
            first.kill()


def test_too_little_memory(tmp_path, model):
    line = refusal(tmp_path, "up", model, "--prefill=0", "--kv-cache-tokens=100000000000")
    assert "too little memory" in line


def test_a_missing_shard(tmp_path, model):
    (model / "model-00002-of-00003.safetensors").unlink()
    assert "model-00002-of-00003.safetensors" in refusal(tmp_path, "up", model, "--prefill=0")


def test_a_truncated_file(tmp_path, model):
    shard = model / "model-00003-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    assert shard.name in refusal(tmp_path, "up", model, "--prefill=0")


def test_a_broken_tokenizer(tmp_path, model):
    (model / "tokenizer.json").write_text("{}")
    assert "tokenizer.json" in refusal(tmp_path, "up", model, "--prefill=0")
