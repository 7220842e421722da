"""ModelRunner against transformers."""

from dataclasses import replace
from functools import cache

import pytest
from tokenizers import Tokenizer

from staffel_engine.checkpoint.checkpoint import Checkpoint
from staffel_engine.runner.model_runner import ModelRunner
from staffel_kernels.interface.blocks import fill_from
from tests.engine.forcing import (
    CAPACITY,
    TOLERANCE,
    chunk,
    oracle_logprobs,
    random_tokens,
    run,
    teacher_force,
    worst_error,
)
from tests.engine.spoiling import with_mixers
from tests.support.checkpoints import (
    CORPUS,
    VARIANTS,
    build_tiny_checkpoint,
    smollm2_folder,
)


def error_against_transformers(checkpoint, kernels, sequences, top=20):
    results = teacher_force(ModelRunner(checkpoint, kernels, CAPACITY), sequences)
    return max(
        worst_error(samples, oracle_logprobs(checkpoint.folder, token_ids), top)
        for token_ids, samples in zip(sequences, results, strict=True)
    )


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Builds each variant once."""
    return cache(
        lambda name: build_tiny_checkpoint(tmp_path_factory.mktemp(name), **VARIANTS[name])
    )


@pytest.fixture
def tiny(folder_of):
    return folder_of("plain")


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_transformers(variant, kernels, folder_of):
    folder = folder_of(variant)
    sequences = [random_tokens(150), random_tokens(33, seed=1)]
    assert oracle_logprobs(folder, sequences[1]).std(dim=-1).mean() > 2
    assert error_against_transformers(Checkpoint(folder), kernels, sequences) < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "spoil"),
    [
        ("rope_theta", lambda rope: replace(rope, theta=10_000)),
        ("linear", lambda rope: replace(rope, scaling=None)),
        ("llama3", lambda rope: replace(rope, scaling=None)),
        ("yarn", lambda rope: replace(rope, scaling=replace(rope.scaling, attention_factor=1))),
        ("yarn_tuned", lambda rope: replace(rope, scaling=replace(rope.scaling, truncate=True))),
    ],
)
def test_a_wrong_rope_does_not_match(variant, spoil, kernels, folder_of):
    checkpoint = Checkpoint(folder_of(variant))
    checkpoint.config = with_mixers(rope=spoil(*checkpoint.config.ropes))(checkpoint.config)
    assert error_against_transformers(checkpoint, kernels, [random_tokens(150)]) > 5 * TOLERANCE


def test_smollm2_matches_transformers(kernels):
    folder = smollm2_folder()
    prompt = f"<|im_start|>user\n{CORPUS}<|im_end|>\n<|im_start|>assistant\nA relay race has"
    token_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(prompt).ids
    # After a near-certain token, the cache's rounding alone moves the tail by almost 0.1.
    assert error_against_transformers(Checkpoint(folder), kernels, [token_ids], top=1) < TOLERANCE


def test_samples_are_for_the_last_tokens_of_their_chunks(tiny, kernels):
    runner = ModelRunner(Checkpoint(tiny), kernels, CAPACITY)
    first, silent, last = (random_tokens(20, seed) for seed in range(3))
    assert run(runner, [chunk(first, 0, 9, [5])]) == []
    samples = run(
        runner,
        [
            chunk(first, 9, 20, [5, 2], 2),
            chunk(silent, 0, 20, [7, 0]),
            chunk(last, 0, 20, [3, 9], 1),
        ],
    )
    assert worst_error(samples[:2], oracle_logprobs(tiny, first)[-2:]) < TOLERANCE
    assert worst_error(samples[2:], oracle_logprobs(tiny, last)[-1:]) < TOLERANCE


@pytest.mark.parametrize("name", ["llama", "kimi_k25"])
def test_another_runner_continues_from_copied_blocks(name, kernels, tiny_models):
    checkpoint, token_ids = Checkpoint(tiny_models[name].folder), random_tokens(40)
    source, target = (ModelRunner(checkpoint, kernels, CAPACITY) for _ in range(2))
    run(source, [chunk(token_ids, 0, 32, [4, 1])])
    target.blocks[0].write_blocks([6, 8], fill_from(source.blocks[0].read_blocks([4, 1])))
    expected = run(source, [chunk(token_ids, 32, 40, [4, 1, 0], 1)])
    assert run(target, [chunk(token_ids, 32, 40, [6, 8, 2], 1)]) == expected
    assert run(target, [chunk(token_ids, 32, 40, [6, 6, 2], 1)]) != expected


@pytest.mark.parametrize(
    "spans",
    [[(0, 80, 5), (0, 1, 1)], [(150, 151, 10)], [(16, 17, 1)]],
    ids=["too many tokens", "past the context", "too few pages"],
)
def test_a_step_that_does_not_fit_is_refused(spans, tiny, kernels):
    runner = ModelRunner(Checkpoint(tiny), kernels, CAPACITY)
    chunks = [chunk(random_tokens(end), start, end, range(pages)) for start, end, pages in spans]
    with pytest.raises(ValueError, match="exceeds"):
        run(runner, chunks)


def test_progress_rises_to_one(tiny, kernels):
    fractions = []
    ModelRunner(Checkpoint(tiny), kernels, CAPACITY, fractions.append)
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < 0.5
    assert fractions[-1] == 1
