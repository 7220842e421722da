"""What the `staffel` command says without starting a mesh."""

import json
import os
import signal
import socket
import subprocess
from importlib.metadata import version

import pytest
from rich.markup import escape
from typer.testing import CliRunner

from staffel.settings.schema import MeshSettings, WorkerSettings
from staffel_cli.main import app
from tests.support.checkpoints import build_tiny_checkpoint
from tests.support.mesh import COMMAND, free_address
from tests.support.refusals import refusal


@pytest.fixture
def model(tmp_path):
    return build_tiny_checkpoint(tmp_path / "model", shard=True)


def test_a_taken_port(tmp_path, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} " in refusal(tmp_path, "up", model, f"--port={port}")
        single = ("cache-index", f"--listen=127.0.0.1:{port}", "--endpoints=none")
        assert "already in use" in refusal(tmp_path, *single)


def test_ctrl_c_does_not_wait_for_a_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HOME": tmp_path,
            "STAFFEL_STATE_DIR": tmp_path,
        }
        up = subprocess.Popen([*COMMAND, "up", "--port=0"], env=os.environ | env)
        with up, silent_hub.accept()[0]:
            up.send_signal(signal.SIGINT)
            assert up.wait(20) == -signal.SIGINT


@pytest.mark.parametrize("name", ["HuggingFaceTB/no-such-model", "./no/such/folder"])
def test_an_unknown_model(tmp_path, name):
    assert name in refusal(tmp_path, "up", name)


def test_an_unknown_architecture(tmp_path, model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"architectures": ["MambaModel"]}))
    assert "MambaModel" in refusal(tmp_path, "up", model)


@pytest.mark.parametrize("flag", ["--decode=0", "--port=x", "--store-bytes=lots", "--backend=tpu"])
def test_a_bad_setting(tmp_path, flag):
    assert flag.partition("=")[0] in refusal(tmp_path, "up", flag)


def test_a_misspelt_key_in_the_config_file(tmp_path):
    (tmp_path / "staffel.yaml").write_text("prefil: 2")
    assert "prefil" in refusal(tmp_path, "up", f"--config={tmp_path}/staffel.yaml")


@pytest.mark.parametrize("command", [["status"], ["chat", "Hello"]])
def test_no_mesh_to_talk_to(tmp_path, command):
    address = free_address()
    assert address in refusal(tmp_path, *command, f"--url={address}")


@pytest.mark.parametrize("command", [[], ["up"], ["decode"], ["keys", "create"]])
def test_h_is_help(command):
    short, long = (CliRunner().invoke(app, [*command, flag]) for flag in ("-h", "--help"))
    assert (short.exit_code, short.output) == (0, long.output)


@pytest.mark.parametrize("settings", [MeshSettings, WorkerSettings])
def test_no_help_text_is_taken_for_markup(settings):
    texts = [field.description or "" for field in settings.model_fields.values()]
    assert [text for text in texts if escape(text) != text] == []


def test_the_help_of_up_has_the_everyday_flags_first():
    text = CliRunner().invoke(app, ["up", "-h"], env={"COLUMNS": "200"}).output
    words = "Everyday", "--port", "--revision", "KV cache", "--store-bytes", "--stall-seconds"
    assert sorted(words, key=text.index) == list(words)


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["up", "a/b", "c/d", "--revision=v1"], "MODEL@REVISION"),
        (["up", "a/b@v1", "a/b@v2"], "one revision of a model"),
        (["up", "a/b@v1", "--revision=v2"], "has a revision already"),
        (["plan", ".", "--revision=v1"], "is a folder"),
    ],
)
def test_a_revision_that_cannot_apply(tmp_path, arguments, fault):
    assert fault in refusal(tmp_path, *arguments)


def test_the_version():
    printed = subprocess.check_output([*COMMAND, "--version"], text=True)
    assert printed == f"staffel {version('staffel')}\n"


def test_a_flag_for_the_database_overrides_the_admin_url_variable(tmp_path):
    url = f"http://{free_address()}"

    def listing(*flags, **env):
        return CliRunner().invoke(app, ["keys", "list", "--json", *flags], env=env)

    local = listing(f"--state-dir={tmp_path}", STAFFEL_ADMIN_URL=url)
    assert json.loads(local.stdout) == {"keys": []}
    for remote in (
        listing(STAFFEL_ADMIN_URL=url, STAFFEL_STATE_DIR=str(tmp_path)),
        listing(f"--url={url}", f"--state-dir={tmp_path}"),
    ):
        assert "no mesh answers" in str(remote.exception)
