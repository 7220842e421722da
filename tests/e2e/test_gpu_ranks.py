"""Overlap scheduling on two ranks of the GPU back end, in Triton's interpreter and over Gloo."""

import pytest

from tests.fakes.interpreted import COMMAND
from tests.kernels.cuda.models import TINY
from tests.support.mesh import Mesh
from tests.support.random_llama import write_random_llama


@pytest.mark.full
def test_placeholders_give_both_ranks_the_sampled_token(tmp_path):
    config = TINY["llama"] | {"attention_bias": False, "num_hidden_layers": 1}
    model = write_random_llama(tmp_path / "model", config)
    flags = ["--tp=2", "--prefill=0", "--deterministic", "--step-tokens=8", "--max-num-seqs=2"]
    options = {"repetition_penalty": 3, "logprobs": True}
    with Mesh.forked(tmp_path, model, *flags, "--kv-cache-tokens=64", command=COMMAND) as mesh:
        answer = mesh.complete([20, 30], 4, **options)
        # The last step of that answer had a placeholder. This request has none.
        last = mesh.complete([20, 30, *answer.token_ids[:3]], 1, **options)
    assert len(set(answer.token_ids)) == 4
    assert (last.token_ids, last.logprobs[0].chosen.logprob) == (
        answer.token_ids[3:],
        answer.logprobs[3].chosen.logprob,
    )
