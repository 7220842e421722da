"""Published checkpoints: a mixture of experts, and a dense Granite 4."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from staffel.runtime.model_source import fetch_description
from tests.support.checkpoints import expected_logprobs
from tests.support.families import GRANITE, GRANITE_4
from tests.support.mesh import Mesh
from tests.support.prompts import LICENCE, QUESTIONS

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

TURN = (
    "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>"
)
WEIGHT_BYTES = 2.01e9  # packed


@pytest.fixture(scope="module")
def folder():
    return Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))


def test_it_matches_transformers(folder, granite):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [*QUESTIONS[:3], f"{LICENCE[:2000]}\nWhat is this?"]
    prompts = [tokenizer.encode(TURN.format(text)).ids for text in texts]
    with granite.counting() as grown:
        answers = [granite.complete(prompt, 16, logprobs=True) for prompt in prompts]
        assert "Paris" in granite.chat("What is the capital of France?", 20).text
    assert grown["decode", "fetched_tokens"] > 350
    assert worst_error(folder, prompts, answers) < 0.25


def test_granite_4_matches_transformers(tmp_path):
    with Mesh.forked(tmp_path, GRANITE_4, "--prefill=0", "--max-model-len=4096") as mesh:
        folder = fetch_description(GRANITE_4)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        texts = [*QUESTIONS[:2], f"{LICENCE[:1500]}\nWhat is this?"]
        prompts = [tokenizer.encode(TURN.format(text)).ids for text in texts]
        answers = [mesh.complete(prompt, 16, logprobs=True) for prompt in prompts]
    assert worst_error(folder, prompts, answers) < 0.25


def worst_error(folder, prompts, answers):
    errors = []
    for prompt, answer in zip(prompts, answers, strict=True):
        rows = expected_logprobs(folder, prompt, answer.token_ids)
        errors += [
            abs(e.chosen.logprob - row[e.chosen.token_id])
            for e, row in zip(answer.logprobs, rows, strict=True)
        ]
    print(f"worst error {max(errors):.3f}, mean {sum(errors) / len(errors):.4f}")
    return max(errors)


def test_each_rank_holds_only_its_share_of_the_weights(folder, tmp_path):
    flags = "--ep=2", "--pp=2"
    with Mesh(tmp_path, GRANITE, "--prefill=0", "--max-model-len=4096", *flags) as mesh:
        assert "Paris" in mesh.chat("What is the capital of France?", 20).text
        leader = mesh.child("decode")
        memory = [rank.memory_info() for rank in (leader, *leader.children())]
    own = [each.rss - each.shared for each in memory]
    print(flags, [f"{byte_count / 1e9:.2f} GB" for byte_count in own])
    assert len(own) == 4
    # The rest is Python and torch.
    assert all(0 < byte_count - WEIGHT_BYTES / len(own) < 0.5e9 for byte_count in own)
