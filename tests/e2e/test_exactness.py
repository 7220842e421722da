"""Parity with transformers, and batch invariance: every path gives the same bits."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import grpc
import pytest
from tokenizers import Tokenizer

from tests.fakes.steady_drafts import COMMAND as STEADY
from tests.kernels.instruction_sets import needs_bf16_dot
from tests.support.checkpoints import expected_logprobs, smollm2_folder
from tests.support.mesh import Mesh, fresh_prompt
from tests.support.prompts import LICENCE, QUESTIONS, STRUCTURED_OUTPUT


@pytest.fixture(scope="module")
def encode():
    tokenizer = Tokenizer.from_file(str(smollm2_folder() / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture(params=["auto", pytest.param("cpu-bf16", marks=needs_bf16_dot)])
def any_backend(request, tmp_path):
    flags = () if request.param == "auto" else ("--prefill=0", f"--backend={request.param}")
    with Mesh.forked(tmp_path, *flags) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def prompts(encode):
    """From a few tokens to over 2,000, with the longest last."""
    texts = [*QUESTIONS, f"{LICENCE[:1500]}\nWhat is this?", f"{LICENCE}\nSummarise it."]
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    return [encode(turn.format(text)) for text in texts]


@pytest.mark.full
def test_each_backend_matches_transformers_up_to_a_long_prompt(any_backend, prompts):
    assert len(prompts) >= 20
    assert len(prompts[-1]) > 2000
    assert_matches_transformers(any_backend, prompts)


@pytest.mark.full
def test_int16_products_match_transformers(tmp_path, prompts):
    with Mesh.forked(tmp_path, "--prefill=0", "--backend=cpu-int16") as mesh:
        assert_matches_transformers(mesh, prompts[-4:-1])


def assert_matches_transformers(mesh, prompts):
    def answer_to(prompt):
        try:
            return mesh.complete(prompt, 16, logprobs=True)
        except grpc.RpcError as error:  # on a busy host, admission rightly refuses the longest
            if "at capacity" not in error.details():
                raise

    with ThreadPoolExecutor(len(prompts)) as pool:
        crowded = list(pool.map(answer_to, prompts))
    answers = [answer or answer_to(prompt) for prompt, answer in zip(prompts, crowded, strict=True)]
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = expected_logprobs(smollm2_folder(), prompt, answer.token_ids)
        for entry, row in zip(answer.logprobs, expected, strict=True):
            assert entry.chosen.logprob == pytest.approx(float(row[entry.chosen.token_id]), abs=0.1)
            assert float(row.max() - row[entry.chosen.token_id]) < 0.2, "not the likeliest token"


@pytest.fixture(scope="module")
def cases(encode):
    sampled = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "frequency_penalty": 0.3}
    sampled |= STRUCTURED_OUTPUT
    return [(encode(LICENCE[3000:5000]), {}), (encode(LICENCE[6000:7000]), sampled)]


@pytest.fixture(scope="module")
def baseline(smol, cases):
    """The log-probabilities of each case, run alone and uncached through prefill and decode."""
    with smol.counting() as grown:
        bits = answer_bits(smol, cases, "baseline")
    assert grown["prefill", "requests"] == len(cases)
    assert grown["decode", "fetched_tokens"] == grown["prefill", "computed_tokens"]
    assert grown["decode", "recomputed_tokens"] == 0
    return bits


def answer_bits(mesh, cases, salt, is_cached=False):
    answers = [
        mesh.complete(prompt, 24, logprobs=True, top_logprobs=5, cache_salt=salt, **options)
        for prompt, options in cases
    ]
    assert all(bool(answer.usage.cached_tokens) == is_cached for answer in answers)
    return [[entry.SerializeToString() for entry in answer.logprobs] for answer in answers]


def test_same_bits_when_cached(smol, cases, baseline):
    assert answer_bits(smol, cases, "baseline", is_cached=True) == baseline


def test_same_bits_in_a_batch(smol, cases, baseline):
    with ExitStack() as batch:
        for number in range(7):
            stream = smol.client.complete(fresh_prompt(3 + 5 * number, number), ignore_eos=True)
            next(batch.enter_context(closing(stream)))
        assert answer_bits(smol, cases, "batch") == baseline
        assert smol.counts()["decode", "running_requests"] >= 7


@pytest.mark.full  # the next test compares with a colocated mesh too
@pytest.mark.parametrize(("threads", "step_tokens"), [(2, 37), (3, 512)])
def test_same_bits_colocated(tmp_path, cases, baseline, threads, step_tokens):
    options = ("--prefill=0", f"--threads={threads}", f"--step-tokens={step_tokens}")
    with Mesh.forked(tmp_path, "--deterministic", *options) as mesh:
        assert answer_bits(mesh, cases, "baseline") == baseline


@pytest.mark.full
def test_same_bits_with_and_without_speculative_decoding(tmp_path, encode):
    prompt = encode(f"{LICENCE[8000:8600]}\n\nAgain:\n\n{LICENCE[8000:8100]}")
    cases = [(prompt, {}), (prompt, {"temperature": 0.5, "seed": 1, "repetition_penalty": 1.02})]
    cases.append((prompt, STRUCTURED_OUTPUT))

    def bits_and_accepted(mesh):
        with mesh.counting() as grown:
            bits = [answer_bits(mesh, [case], f"drafts {n}") for n, case in enumerate(cases)]
        return bits, grown["decode", "accepted_tokens"]

    with Mesh.forked(tmp_path, command=STEADY) as drafting:
        bits, accepted = bits_and_accepted(drafting)
    assert accepted > 0
    with Mesh.forked(tmp_path, "--prefill=0", "--draft-tokens=0", "--disk-bytes=0") as plain:
        assert bits_and_accepted(plain) == (bits, 0)


def test_another_seed_or_one_other_token_gives_other_bits(smol, cases, baseline):
    (first, _), (second, options) = cases
    changed = [([first[0] + 1, *first[1:]], {}), (second, options | {"seed": 8})]
    for bits, expected in zip(answer_bits(smol, changed, "control"), baseline, strict=True):
        assert bits != expected
