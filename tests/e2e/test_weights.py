"""Packed and compressed weights, on published models and running workers."""

import subprocess
from pathlib import Path

import psutil
import pytest
from huggingface_hub import snapshot_download

from tests.support.checkpoints import SMOLLM2
from tests.support.mesh import COMMAND, Mesh, fresh_prompt

SMALL = ("--max-model-len=1024", "--kv-cache-tokens=1024")


def resident_weights(worker):
    [area] = [area for area in worker.memory_maps() if area.path.endswith(".staffel-weights")]
    return area


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))


def test_workers_share_one_copy(smol):
    smol.complete(fresh_prompt(200, "shared"), 2)
    prefill, decode = (resident_weights(smol.child(role)) for role in ("prefill", "decode"))
    assert prefill.path == decode.path
    assert prefill.pss + decode.pss == pytest.approx(
        smol.status("decode")[0]["weight_bytes"], rel=0.02
    )


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_published_model_is_smaller_and_the_same(tmp_path):
    source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"])
    small, prompt = tmp_path / "small", fresh_prompt(200, "forms")
    with psutil.Popen([*COMMAND, "compress", source, small]) as command:
        most_bytes = 0
        while command.poll() is None:
            most_bytes = max(most_bytes, command.memory_info().rss)
            psutil.wait_procs([command], 0.1)
    assert most_bytes < 200e6
    assert folder_bytes(small) < 0.68 * folder_bytes(source)

    def served(folder, weights):
        """The two meshes share one disk cache."""
        with Mesh.forked(tmp_path, folder, f"--weights={weights}", *SMALL) as mesh:
            answer = mesh.complete(prompt, 12, logprobs=True)
            mesh.wait_until_written()
            cold = mesh.complete(prompt, 12, logprobs=True, cache_salt=weights)
            assert cold.logprobs == answer.logprobs
            return answer, resident_weights(mesh.child("prefill")).rss

    (plain, plain_bytes), (packed, packed_bytes) = served(source, "plain"), served(small, "packed")
    print(f"{plain_bytes=} {packed_bytes=} {folder_bytes(source)=} {folder_bytes(small)=}")
    assert packed_bytes < 0.76 * plain_bytes
    assert (packed.logprobs, packed.cache["disk_tokens"]) == (plain.logprobs, 192)


@pytest.mark.full
def test_a_flipped_bit_stops_the_start(tiny_models, tmp_path):
    small = tmp_path / "small"
    subprocess.run([*COMMAND, "compress", tiny_models["llama"].folder, small], check=True)
    content = bytearray((path := small / "model.compressed.safetensors").read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)
    flags = "--port=0", f"--state-dir={tmp_path}", "--prefill=0"
    result = subprocess.run([*COMMAND, "up", small, *flags], capture_output=True, text=True)
    assert result.returncode == 1
    assert f"{path} is truncated or damaged" in result.stderr
