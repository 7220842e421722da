"""Each family against transformers, on small random checkpoints."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from staffel_engine.checkpoint.checkpoint import Checkpoint
from staffel_engine.config.errors import CheckpointError
from staffel_engine.config.families import FAMILIES, read_config
from staffel_engine.config.fields import Fields
from staffel_engine.contracts.step import Capacity
from staffel_engine.runner.model_runner import ModelRunner
from staffel_kernels.cpu import CpuKernels
from tests.engine.forcing import (
    chunk,
    errors,
    oracle_logprobs,
    random_tokens,
    run,
    runner_for,
    teacher_force,
)
from tests.kernels.instruction_sets import NAMES, each_instruction_set
from tests.support import kimi
from tests.support.families import CONFIGS

SEQUENCES = [random_tokens(150), random_tokens(33, seed=1)]
# The oracle rounds its cache too, which leaves errors of about 0.001.
TOLERANCE = 0.02
# Where two experts all but tie, even that can tip the choice, and then one token differs.
MIN_SHARE_WITH_EXPERTS = 0.99


def share_that_matches(found):
    return sum(error < TOLERANCE for error in found) / len(found)


def errors_of(checkpoint, kernels, oracle):
    results = teacher_force(runner_for(checkpoint, kernels), SEQUENCES)
    return [
        error
        for token_ids, samples in zip(SEQUENCES, results, strict=True)
        for error in errors(samples, oracle_logprobs(oracle, token_ids, bf16_cache=True))
    ]


def test_every_family_is_tested(tiny_models):
    folders = (tiny_models[name].folder for name in CONFIGS)
    names = {json.loads((f / "config.json").read_text())["architectures"][0] for f in folders}
    assert names == set(FAMILIES)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_matches_transformers(name, kernels, tiny_models):
    model = tiny_models[name]
    checkpoint = Checkpoint(model.folder)
    assert oracle_logprobs(model.oracle, SEQUENCES[1]).std(dim=-1).mean() > 2
    least = MIN_SHARE_WITH_EXPERTS if checkpoint.config.experts else 1
    assert share_that_matches(errors_of(checkpoint, kernels, model.oracle)) >= least


def with_experts(**changes):
    return lambda config: replace(config, experts=replace(config.experts, **changes))


def with_routing(**changes):
    return lambda config: with_experts(routing=replace(config.experts.routing, **changes))(config)


def with_attention(**changes):
    return lambda config: replace(config, attention=replace(config.attention, **changes))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("kimi_k25", with_experts(has_correction_bias=False)),
        ("kimi_k25_int4", with_experts(has_correction_bias=False)),
        ("kimi_k25", with_experts(shared_size=0)),
        ("kimi_k25", with_routing(scale=1)),
        ("kimi_k25", with_attention(interleaved=False)),
        ("kimi_k25", with_attention(scale=40**-0.5)),
        ("deepseek_v3", with_routing(group_count=1, top_k_groups=1)),
        ("qwen3_moe", with_routing(normalise=False)),
        ("qwen3", with_attention(head_norms=False)),
        ("qwen2", with_attention(qkv_bias=False)),
        ("granite_moe", lambda config: replace(config, residual_scale=1)),
    ],
)
def test_a_wrong_model_does_not_match(name, spoil, tiny_models):
    checkpoint = Checkpoint(tiny_models[name].folder)
    checkpoint.config = spoil(checkpoint.config)
    found = errors_of(checkpoint, CpuKernels(2), tiny_models[name].oracle)
    assert share_that_matches(found) < 0.5


@pytest.mark.parametrize(
    "name", ["kimi_k25", pytest.param("kimi_k25_int4", marks=pytest.mark.full)]
)
def test_kimi_matches_beyond_its_original_context(name, tiny_models):
    model, token_ids, pages = tiny_models[name], random_tokens(4352), range(272)
    expected = oracle_logprobs(model.oracle, token_ids, bf16_cache=True)[4096:]

    def last_errors(checkpoint):
        runner = ModelRunner(checkpoint, CpuKernels(2), Capacity(272, 4352, 4096, 256))
        run(runner, [chunk(token_ids, 0, 4096, pages)])
        return errors(run(runner, [chunk(token_ids, 4096, 4352, pages, 256)]), expected)

    checkpoint = Checkpoint(model.folder)
    assert share_that_matches(last_errors(checkpoint)) >= MIN_SHARE_WITH_EXPERTS
    checkpoint.config = replace(
        checkpoint.config, rope=replace(checkpoint.config.rope, scaling=None)
    )
    assert share_that_matches(last_errors(checkpoint)) < 0.5


each_moe = pytest.mark.parametrize(
    "name", ["kimi_k25_int4", "deepseek_v3", "granite_moe", "qwen3_moe"]
)


def first_answer(folder, kernels, sequences, seed):
    return teacher_force(runner_for(Checkpoint(folder), kernels), sequences, seed)[0]


@cache
def answer_alone(folder):
    return first_answer(folder, CpuKernels(1, "portable"), SEQUENCES[:1], 0)


@each_moe
@each_instruction_set
def test_every_path_gives_the_same_bits(name, instruction_set, tiny_models):
    folder, seed = tiny_models[name].folder, 1 + NAMES.index(instruction_set)
    kernels = CpuKernels(1 + seed, instruction_set)
    assert first_answer(folder, kernels, SEQUENCES, seed) == answer_alone(folder)


@each_moe
def test_another_first_token_gives_other_bits(name, tiny_models):
    folder, changed = tiny_models[name].folder, [1, *SEQUENCES[0][1:]]
    assert first_answer(folder, CpuKernels(1), [changed], 0)[-1] != answer_alone(folder)[-1]


def test_tiny_checkpoints_have_the_published_names(tiny_models):
    def tensors(name):
        return load_file(tiny_models[name].folder / "model.safetensors")

    expert = "language_model.model.layers.1.mlp.experts.11.down_proj"
    assert tensors("kimi_k25_int4")[f"{expert}.weight_packed"].dtype == torch.int32
    assert f"{expert}.weight" in tensors("kimi_k25")
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in tensors("granite_moe")


def test_kimi_stops_at_the_end_of_a_turn_too(tiny_models):
    config = read_config(tiny_models["kimi_k25"].folder)
    assert config.eos_token_ids == {kimi.IDS["[EOS]"], kimi.IDS["<|im_end|>"]}


def quantised(**changes):
    group = kimi.QUANTISATION["config_groups"]["group_0"]
    groups = {"group_0": group | {"weights": group["weights"] | changes}}
    return {"quantization_config": kimi.QUANTISATION | {"config_groups": groups}}


@pytest.mark.parametrize(
    ("name", "overrides", "named"),
    [
        ("mistral", {"sliding_window": 64}, "sliding_window is 64"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("granite_4", {"layer_types": ["mamba", "attention", "mamba"]}, "Mamba layers"),
        ("granite_4", {"num_local_experts": 4}, "num_local_experts"),
        ("granite_4", {"position_embedding_type": "nope"}, "position_embedding_type"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "7 of 6 eligible experts"),
        ("qwen3_moe", quantised(), "quantization_config is not supported"),
        ("deepseek_v3", {"n_group": 5}, "5 groups"),
        ("deepseek_v3", {"topk_group": 5}, "5 of 4 groups"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ("deepseek_v3", quantised(num_bits=8), "num_bits"),
        ("deepseek_v3", quantised(group_size=128), "group_size"),
        ("deepseek_v3", quantised(symmetric=False), "symmetric"),
        ("deepseek_v3", quantised(actorder="group"), "actorder"),
        ("deepseek_v3", quantised() | {"moe_intermediate_size": 48}, "multiple of 32"),
    ],
)
def test_what_is_not_supported_is_named(name, overrides, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | overrides))
    with pytest.raises(CheckpointError, match=named):
        read_config(tmp_path)


def test_qwens_yarn_recipe_lengthens_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = CONFIGS["qwen3"] | {"max_position_embeddings": 40960}
    for scaling, expected in ((None, 40960), (yarn, 131072)):
        (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
        assert read_config(tmp_path).context_tokens == expected


def test_a_null_flag_is_false_as_in_transformers():
    fields = Fields({"null": None}, "")
    assert (fields.flag("null", True), fields.flag("absent", True)) == (False, True)
