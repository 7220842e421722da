"""Draft models and LoRA adapters on real workers: handed off, on two ranks, and after a death."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from tests.engine.forcing import TOLERANCE
from tests.fakes.steady_drafts import COMMAND as STEADY
from tests.support import forking
from tests.support.adapters import peft_logprobs, write_adapter
from tests.support.checkpoints import build_tiny_checkpoint, smollm2_folder
from tests.support.eagle3 import Eagle3
from tests.support.families import CONFIGS
from tests.support.mesh import COMMAND, Mesh, fresh_prompt
from tests.support.mtp import Mtp
from tests.support.prompts import STRUCTURED_OUTPUT

pytestmark = pytest.mark.full

PROMPT = fresh_prompt(97, 0, 320)
HOT = {"temperature": 2.0, "seed": 1, "logprobs": True}  # the noise decides, so any head can hit
SMALL_STEPS = "--step-tokens=48"  # so that the prompt is handed off


def bits(responses):
    return [entry.SerializeToString() for each in responses for entry in each.logprobs]


def through_a_death(mesh, prompt, count, **options):
    """Kill the only decode worker, as soon as it has answered."""
    options = {"model": mesh.model, "ignore_eos": True, "timeout": 120} | options
    with (
        mesh.counting(),
        closing(mesh.client.complete(prompt, max_tokens=count, **options)) as call,
    ):
        worker = mesh.child("decode")
        first = next(call)
        worker.kill()
        responses = [first, *call]
    assert mesh.child("decode").pid != worker.pid
    assert mesh.counts()["decode", "generated_tokens"]
    return bits(responses)


@pytest.mark.parametrize(("kind", "tp"), [("mtp", 1), ("mtp", 2), ("eagle3", 2), ("model", 2)])
def test_drafts_change_no_bit(tiny_models, tmp_path, kind, tp):
    folder = tiny_models["qwen3_5" if kind == "mtp" else "qwen3"].folder
    if kind == "mtp":
        folder, draft = Mtp("qwen3_5", folder, tmp_path).folder, "mtp"
    elif kind == "eagle3":
        head = Eagle3(
            CONFIGS["qwen2"] | {"model_type": "llama"}, torch.zeros(()), torch.arange(320)
        )
        draft = head.save(tmp_path / "head")
    else:
        draft = build_tiny_checkpoint(tmp_path / "small", num_hidden_layers=1)
    count, flags = 600 if tp == 1 else 40, (folder, f"--tp={tp}", SMALL_STEPS)
    with Mesh.forked(tmp_path, *flags, "--prefill=0", "--draft-tokens=0") as plain:
        expected = bits(plain.complete(PROMPT, count, **HOT).responses)
    with Mesh.forked(tmp_path, *flags, f"--draft-model={draft}", command=STEADY) as mesh:
        with mesh.counting() as grown:
            assert bits(mesh.complete(PROMPT, count, **HOT).responses) == expected
        assert grown["decode", "fetched_tokens"] == 96
        assert grown["decode", "accepted_tokens"]  # none of which can be an n-gram's
        if tp == 1:
            assert through_a_death(mesh, PROMPT, count, **HOT) == expected


def test_a_real_small_model_drafts_under_a_grammar(tmp_path):
    def answer(*flags):
        mesh = Mesh.forked(tmp_path, "--prefill=0", *flags, command=STEADY)
        with mesh, mesh.counting() as grown:
            options = {"temperature": 0.7, "seed": 2, "logprobs": True, **STRUCTURED_OUTPUT}
            found = bits(mesh.chat("Describe a relay race.", 40, **options).responses)
        return found, grown["decode", "accepted_tokens"]

    large = "HuggingFaceTB/SmolLM2-360M-Instruct"
    found, accepted = answer(large, f"--draft-model={smollm2_folder()}")
    assert accepted > 5
    assert answer(large, "--draft-tokens=0") == (found, 0)


def test_adapters_give_peft_s_answers_at_once_handed_off_and_after_a_death(tiny_models, tmp_path):
    base = tiny_models["qwen3_5"].folder
    folders = {
        n: write_adapter(base, tmp_path / n, ord(n), target_modules="all-linear") for n in "ab"
    }
    flags = [f"--lora={name}={folder}" for name, folder in folders.items()]
    with Mesh.forked(tmp_path, base, SMALL_STEPS, *flags) as mesh, ThreadPoolExecutor(3) as pool:
        with mesh.counting() as grown:
            names = [*folders, mesh.model]
            answers = list(pool.map(lambda n: mesh.complete(PROMPT, 20, model=n, **HOT), names))
        assert grown["decode", "fetched_tokens"] == 3 * 96
        assert not any(answer.usage.cached_tokens for answer in answers)
        for folder, answer in zip(folders.values(), answers, strict=False):
            rows = peft_logprobs(base, folder, PROMPT + answer.token_ids)[len(PROMPT) - 1 : -1]
            expected = rows[range(20), answer.token_ids].tolist()
            found = [entry.chosen.logprob for entry in answer.logprobs]
            assert found == pytest.approx(expected, abs=TOLERANCE)
        assert len({tuple(bits(answer.responses)) for answer in answers}) == 3

        again = mesh.complete(PROMPT, 600, model="b", **HOT)
        assert again.usage.cached_tokens == 96
        assert bits(again.responses)[:20] == bits(answers[1].responses)
        assert through_a_death(mesh, PROMPT, 600, model="b", **HOT) == bits(again.responses)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--lora=a={adapter}"],
            "--lora a does not fit the model: base_model.model.model.layers.0",
        ),
        (["--lora=a={base}"], "--lora a: cannot read"),
        (["--draft-model=mtp"], "num_nextn_predict_layers is 0 or missing"),
        (["--draft-model={base}", "--pp=2"], "cannot work with --tp 1 --ep 1 --pp 2"),
    ],
)
def test_what_does_not_fit_is_refused_at_start(tiny_models, tmp_path, flags, message):
    base = tiny_models["qwen3"].folder
    adapter = write_adapter(tiny_models["llama"].folder, tmp_path / "adapter")
    flags = [flag.format(base=base, adapter=adapter) for flag in flags]
    command = [*COMMAND, "up", base, "--port=0", f"--state-dir={tmp_path}", *flags]
    result = forking.run(command)
    assert result.returncode
    assert message in " ".join((result.stdout + result.stderr).split())
