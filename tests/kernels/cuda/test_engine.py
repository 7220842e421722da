"""A tiny Llama and a tiny Kimi, through the engine, on graphs with their padding."""

import time

import pytest
import torch

from staffel_engine.contracts.step import Capacity
from staffel_engine.runner.model_runner import ModelRunner
from staffel_kernels.cuda import TritonKernels
from staffel_kernels.interface.sampling import Sampling
from staffel_kernels.interface.step import PLACEHOLDER
from tests.engine.forcing import random_tokens
from tests.kernels.cuda.comparing import REFERENCE
from tests.kernels.cuda.models import TINY, RandomCheckpoint
from tests.kernels.cuda.serving import assert_alike, generate

pytestmark = pytest.mark.full

CAPACITY = Capacity(page_count=8, context_tokens=48, step_tokens=24, max_sequences=4)
GRAPH_SIZES = (4, 12)  # the first step is too large for these, and the others do not fill them
PROMPTS = [random_tokens(length, seed=length) for length in (2, 14, 15)]
SAMPLING = Sampling(temperature=0.8, seed=5, top_logprob_count=3)

each_model = pytest.mark.parametrize("name", TINY)


def runner_of(name, kernels):
    return ModelRunner(RandomCheckpoint(TINY[name]), kernels, CAPACITY)


def answers(runner, prompts=PROMPTS, count=4):
    timed = generate(runner, CAPACITY, prompts, SAMPLING, count)
    return [[sampled for _, sampled in answer] for answer in timed]


@each_model
def test_it_generates_the_reference_s_tokens(device, name):
    runner = runner_of(name, TritonKernels(device, False, torch.float32, GRAPH_SIZES))
    assert_alike(answers(runner), answers(runner_of(name, REFERENCE)), 0.005)


@each_model
def test_in_bf16_it_is_as_close_as_bf16_allows(device, name):
    runner = runner_of(name, TritonKernels(device, graph_sizes=GRAPH_SIZES))
    expected = answers(runner_of(name, REFERENCE), count=2)
    assert_alike(answers(runner, count=2), expected, 0.15)


@each_model
def test_deterministic_bits_are_the_same_on_graphs_in_a_crowd_and_eagerly_alone(device, name):
    crowd = answers(runner_of(name, TritonKernels(device, True, graph_sizes=GRAPH_SIZES)), count=3)
    eager = runner_of(name, TritonKernels(device, True, graph_sizes=()))
    assert answers(eager, PROMPTS[2:], count=3) == crowd[2:]
    assert answers(eager, [[0, *PROMPTS[2][1:]]], count=1)[0] != crowd[2][:1]


def test_a_step_starts_before_the_tokens_of_the_last_are_known(device, monkeypatch):
    runner = runner_of("llama", TritonKernels(device, False, torch.float32, GRAPH_SIZES))
    counts, forward = [], runner.forward
    monkeypatch.setattr(
        runner,
        "forward",
        lambda step: counts.append(step.token_ids.count(PLACEHOLDER)) or forward(step),
    )
    sample = runner.sample

    def late(given):
        result = sample(given)
        return device.download(torch.zeros(1), lambda _: time.sleep(0.05) or result.result())

    monkeypatch.setattr(runner, "sample", late)
    expected = answers(runner_of("llama", REFERENCE), PROMPTS[:2])
    assert_alike(answers(runner, PROMPTS[:2]), expected, 0.005)
    assert counts == [0, 0, 2, 2]


def test_a_prefill_on_a_graph_computes_one_row_of_logits(device, monkeypatch):
    runner = runner_of("llama", TritonKernels(device, False, torch.float32, GRAPH_SIZES))
    runner.prepare()
    shapes, linear = [], device.linear
    monkeypatch.setattr(
        device, "linear", lambda out, *given: shapes.append(out.shape) or linear(out, *given)
    )
    answers(runner, [random_tokens(10, seed=1)], count=1)
    assert shapes[-1] == (1, TINY["llama"]["vocab_size"])
