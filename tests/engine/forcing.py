"""Feeds a runner given tokens, and compares what it predicts with an oracle."""

import random
from array import array
from dataclasses import replace
from functools import cache

from staffel_engine.config.kv_groups import bounded_group
from staffel_engine.contracts.step import Capacity
from staffel_engine.runner.model_runner import ModelRunner
from staffel_kernels.interface.sampling import Sampling
from staffel_kernels.interface.step import Joined, SampleInput, StepInput
from tests.support.checkpoints import reference_logprobs

CAPACITY = Capacity(page_count=40, context_tokens=150, step_tokens=80, max_sequences=80)
TOP_20 = Sampling(temperature=0, top_logprob_count=20)
# The KV cache is bf16, and transformers' is float32.
TOLERANCE = 0.1

_cached_logprobs = cache(reference_logprobs)


def oracle_logprobs(folder, token_ids, bf16_cache=False):
    """`reference_logprobs`, computed once for all the tests that compare with it."""
    return _cached_logprobs(folder, tuple(token_ids), bf16_cache)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(320), k=count)


def runner_for(checkpoint, kernels, capacity=CAPACITY, **options):
    """A runner whose bounded KV group, if it has one, has as many pages as the full one."""
    if bounded := bounded_group(checkpoint.config):
        capacity = replace(capacity, bounded=bounded, bounded_page_count=capacity.page_count)
    return ModelRunner(checkpoint, kernels, capacity, **options)


def chunk(token_ids, start, end, pages, sample_count=0):
    return start, array("i", token_ids[start:end]), array("i", pages), sample_count


def step_of(chunks, group_count=1):
    """A step in which each chunk joins afresh."""
    step = StepInput()
    for slot, (start, token_ids, pages, sample_count) in enumerate(chunks):
        step.joined.append(Joined(slot, TOP_20, 0))
        for group in range(group_count):
            step.set_pages(slot, 0, pages, group)
        step.add_chunk(slot, start, token_ids, sample_count)
    return step


def run(runner, chunks):
    runner.forward(step_of(chunks, len(runner.blocks)))
    output = runner.sample(SampleInput()).result()
    return output.rows(0, len(output.token_ids))


def teacher_force(runner, sequences, seed=0):
    """Run the sequences together, in uneven chunks on scattered pages, sampling at every token.

    The longest come first, so that each keeps its batch slot.
    """
    rng = random.Random(seed)
    pages = rng.sample(range(CAPACITY.page_count), CAPACITY.page_count)
    results = [[] for _ in sequences]
    while True:
        chunks, owners = [], []
        for index, (token_ids, result) in enumerate(zip(sequences, results, strict=True)):
            start = len(result)
            end = min(start + rng.choice([1, 1, 7, 16, 37]), len(token_ids))
            if start < end:
                chunks.append(chunk(token_ids, start, end, pages[index::2], end - start))
                owners += [result] * (end - start)
        if not chunks:
            return results
        for result, sampled in zip(owners, run(runner, chunks), strict=True):
            result.append(sampled)


def errors(samples, expected, top=20):
    """Each position's worst error, by token and by rank, so that a missing top token counts."""
    worst = []
    for sampled, row in zip(samples, expected, strict=True):
        found = []
        ranked = row.topk(top).values.tolist()
        for (token_id, value), at_rank in zip(sampled.top_logprobs[:top], ranked, strict=True):
            found += [abs(value - float(row[token_id])), abs(value - at_rank)]
        assert all(error >= 0 for error in found), "a log-probability is NaN"
        worst.append(max(found))
    return worst


def worst_error(samples, expected, top=20):
    return max(errors(samples, expected, top))
