"""Workers of several ranks, as processes on torch.distributed, serving a shrunken Kimi K2.5."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.support import forking, kimi
from tests.support.checkpoints import SMOLLM2, expected_logprobs
from tests.support.mesh import (
    COMMAND,
    GREEDY,
    Answer,
    Mesh,
    alone,
    eventually,
    free_address,
    fresh_prompt,
)

pytestmark = pytest.mark.full

FOUR_RANKS = ("--ep=2", "--pp=2", "--prefill=0")
ROUNDING = 0.02


@pytest.fixture(scope="module")
def model(tiny_models):
    return tiny_models["kimi_k25_int4"]


@pytest.fixture(scope="module")
def models(model, tiny_models):
    """An MLA model, whose KV cache each TP rank replicates, and a GQA one, whose is sharded."""
    return [str(model.folder), str(tiny_models["granite_moe"].folder)]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory, models):
    with Mesh.forked(tmp_path_factory.mktemp("one_rank"), *models, "--prefill=0") as mesh:
        mesh.model = models[0]
        yield mesh


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory, model):
    with Mesh.forked(
        tmp_path_factory.mktemp("four"), model.folder, *FOUR_RANKS, "--step-tokens=64"
    ) as mesh:
        yield mesh


def answer(mesh, key, length=200, **options):
    prompt = fresh_prompt(length, key, vocab_size=300)
    result = mesh.complete(prompt, 12, logprobs=True, **options)
    return result.token_ids, [entry.chosen.logprob for entry in result.logprobs]


def assert_same_within_rounding(mesh, one_rank, key, **options):
    (token_ids, logprobs), expected = (
        answer(mesh, key, **options),
        answer(one_rank, key, **options),
    )
    assert token_ids == expected[0]
    assert logprobs == pytest.approx(expected[1], abs=ROUNDING)


def test_kimi_matches_transformers_through_the_mesh(one_rank, model):
    token_ids, logprobs = answer(one_rank, "oracle", length=4200)
    prompt = fresh_prompt(4200, "oracle", vocab_size=300)
    rows = expected_logprobs(model.oracle, prompt, token_ids, bf16_cache=True)
    assert logprobs == pytest.approx(rows[range(12), token_ids].tolist(), abs=ROUNDING)


@pytest.mark.parametrize("end", ["[EOS]", "<|im_end|>"])
def test_kimi_chats_and_stops_on_both_end_tokens(one_rank, end):
    reply = one_rank.chat("Hello", 5, logit_bias={kimi.IDS[end]: 100})
    assert (reply.token_ids, reply.text) == ([kimi.IDS[end]], "")


def test_an_image_is_refused(one_rank):
    content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]
    response = one_rank.post("chat/completions", messages=[{"role": "user", "content": content}])
    assert response.status_code == 400
    assert "an image is not supported" in response.text


def test_four_ranks_match_one(four_ranks, one_rank):
    assert_same_within_rounding(four_ranks, one_rank, "four")
    options = {"temperature": 0.7, "seed": 3, "repetition_penalty": 1.3, "logit_bias": {7: 2}}
    assert_same_within_rounding(four_ranks, one_rank, "sampled", **options)


def test_four_ranks_give_the_same_bits_alone_and_in_a_batch(four_ranks):
    alone = [answer(four_ranks, seed, 20 + 50 * seed, cache_salt="alone") for seed in range(7)]
    with ThreadPoolExecutor(7) as pool:
        batched = pool.map(lambda seed: answer(four_ranks, seed, 20 + 50 * seed), range(7))
    assert list(batched) == alone
    four_ranks.wait_until_idle()


def test_four_ranks_score_a_prompt_with_the_bits_of_its_generation(four_ranks):
    prompt, options = fresh_prompt(300, "scored", 300), {"logprobs": True, "top_logprobs": 2}
    generated = four_ranks.complete(prompt, 8, **options)
    scored = four_ranks.complete(prompt + generated.token_ids, 0, prompt_logprobs=2)
    assert [e for r in scored.responses for e in r.prompt_logprobs][299:] == generated.logprobs


def test_another_layout_is_reported_and_not_used(one_rank, model):
    flags = (f"--model-folder={model.folder}", "--tp=2")
    with one_rank.extra_worker("prefill", *flags) as address, one_rank.counting() as grown:
        answer(one_rank, "unlike", length=600)
        [warning] = one_rank.status("router")[0]["warnings"]
    assert address in warning
    assert "parallel layout (--tp 2 --ep 1 --pp 1 against --tp 1" in warning
    assert "--mixed-layouts" in warning
    assert grown["prefill", "requests"] == 0


@pytest.mark.parametrize(
    "flags",
    [
        ("--prefill-tp=2",),
        ("--tp=2", "--pp=2", "--prefill-tp=1"),
    ],
    ids=" ".join,
)
def test_unlike_pools_exchange_blocks_when_told_to(flags, models, one_rank, tmp_path):
    with Mesh.forked(tmp_path, *models, *flags, "--mixed-layouts") as mesh:
        for name in models:
            with mesh.counting() as grown:
                assert_same_within_rounding(mesh, one_rank, "mixed", model=name, length=600)
            assert grown["decode", "fetched_tokens"] == 592
            assert grown["decode", "recomputed_tokens"] == 0


@pytest.mark.parametrize("flag", ["--tp=2", "--ep=2", "--pp=2"])
def test_each_kind_alone_matches_one_rank(flag, model, one_rank, tmp_path):
    with Mesh.forked(tmp_path, model.folder, flag) as mesh, mesh.counting() as grown:
        assert_same_within_rounding(mesh, one_rank, flag, length=600)
    assert (grown["decode", "fetched_tokens"], grown["decode", "recomputed_tokens"]) == (592, 0)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_lost_rank_ends_its_worker_and_its_streams_go_on(four_ranks, blow):
    before = answer(four_ranks, "lost")
    leader = four_ranks.child("decode")
    ranks, shown = [leader, *leader.children()], len(four_ranks.output)
    stream = four_ranks.client.complete([9], max_tokens=400, **GREEDY)
    first = next(stream)
    ranks[-1].send_signal(blow)
    assert Answer([first, *stream]).token_ids == four_ranks.complete([9], 400).token_ids
    eventually(lambda: all(map(has_ended, ranks)))
    four_ranks.wait_until_whole()
    assert "rank " in four_ranks.output[shown:]
    assert answer(four_ranks, "lost") == before


def test_no_rank_outlives_its_leader(four_ranks):
    leader = four_ranks.child("decode")
    followers = leader.children()
    followers[0].send_signal(signal.SIGSTOP)
    four_ranks.restart("decode")
    assert len(followers) == 3
    assert all(map(has_ended, followers))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ranks_start_from_two_torchruns_as_on_two_hosts(model, one_rank, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (host, port), address = free_address().split(":"), free_address()
    endpoints = one_rank.run_folder / "endpoints.json"
    listed = endpoints.read_text()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    meeting = [f"--master-addr={host}", f"--master-port={port}"]
    worker = [
        "-m",
        "staffel",
        "decode",
        "--model=spread",
        f"--model-folder={model.folder}",
        "--tp=2",
    ]
    joining = [f"--listen={address}", f"--endpoints={endpoints}", f"--state-dir={tmp_path}"]
    with ExitStack() as stack:
        for node in range(2):
            command = [*torchrun, f"--node-rank={node}", *meeting, *worker, *joining]
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        stack.callback(endpoints.write_text, listed)
        endpoints.write_text(
            json.dumps([*json.loads(listed), {"role": "decode", "address": address}])
        )
        eventually(lambda: "spread" in [each.name for each in one_rank.client.models()], 90)
        token_ids, logprobs = answer(one_rank, "torchrun", model="spread")
    assert (token_ids, pytest.approx(logprobs, abs=ROUNDING)) == answer(one_rank, "torchrun")


def refusal(tmp_path, *arguments, env=None):
    command = [*COMMAND, *map(str, arguments), f"--state-dir={tmp_path}"]
    result = forking.run(command, timeout=90, env=env)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_layouts_that_cannot_work_are_refused_at_start(model, tmp_path):
    assert "These can: --tp 1; --tp 3; --tp 9" in refusal(
        tmp_path, "up", SMOLLM2, "--tp=2", "--port=0"
    )
    unlike = refusal(tmp_path, "up", model.folder, "--prefill-tp=2", "--port=0")
    assert "--mixed-layouts" in unlike
    odd = refusal(tmp_path, "up", model.folder, "--prefill-tp=3", "--port=0")
    assert odd.startswith("error: for prefill workers, --tp 3")
    unused = refusal(tmp_path, "up", model.folder, "--prefill-pp=2", "--prefill=0", "--port=0")
    assert "--prefill 0 starts none" in unused


def test_a_world_of_another_size_is_refused(model, tmp_path, monkeypatch):
    for name, value in {
        "RANK": 1,
        "WORLD_SIZE": 3,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    flags = (f"--model={model.folder}", *alone(tmp_path), "--pp=2")
    assert "WORLD_SIZE is 3, but --tp times --pp is 2" in refusal(tmp_path, "decode", *flags)


def test_a_fault_in_one_rank_is_reported_by_the_leader(model, tmp_path):
    for file in model.folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    tensors = load_file(model.folder / "model.safetensors")
    del tensors["language_model.lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    message = refusal(tmp_path, "up", tmp_path, "--pp=2", "--prefill=0", "--port=0")
    assert "rank 1: " in message
    assert "lm_head.weight" in message


def test_ranks_with_different_layouts_are_refused(model, tmp_path):
    host, port = free_address().split(":")
    world = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    flags = (f"--model={model.folder}", *alone(tmp_path))

    def rank(number, flag):
        return refusal(tmp_path, "decode", *flags, flag, env=os.environ | world | {"RANK": number})

    with ThreadPoolExecutor(2) as pool:
        leader, _ = pool.map(rank, "01", ["--tp=2", "--pp=2"])
    assert leader == "error: rank 0: rank 1 differs from it in its layout"


def test_a_follower_that_fails_first_has_its_cause_reported(model, tmp_path):
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "model.safetensors", 5000)
    flags = (f"--model={tmp_path}", *alone(tmp_path), "--tp=2")
    with psutil.Popen([*COMMAND, "decode", *flags], stderr=subprocess.PIPE, text=True) as leader:
        try:
            [follower] = eventually(leader.children)
            leader.suspend()
            eventually(lambda: has_ended(follower), 60)
            leader.resume()
            assert "model.safetensors" in leader.stderr.read().splitlines()[-1]
        finally:
            with suppress(psutil.NoSuchProcess):
                leader.kill()


def test_a_rank_that_hangs_while_loading_ends_its_worker(model, tmp_path):
    flags = (f"--model={model.folder}", *alone(tmp_path), "--tp=2")
    command = [*COMMAND, "decode", *flags, f"--state-dir={tmp_path}"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as leader:
        try:
            next(line for line in leader.stderr if "loading weights" in line)
            leader.children()[0].suspend()
            assert leader.wait(90) == 1
            assert "rank 1 died or stopped answering" in leader.stderr.read()
        finally:
            with suppress(psutil.NoSuchProcess):
                leader.kill()
