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
from staffel_kernels.interface.shapes import Activation
from tests.engine.forcing import (
    chunk,
    errors,
    oracle_logprobs,
    random_tokens,
    run,
    runner_for,
    teacher_force,
)
from tests.engine.spoiling import with_experts, with_mixers, with_model, with_routing
from tests.kernels.instruction_sets import NAMES, each_instruction_set
from tests.support import kimi
from tests.support.families import CONFIGS

SEQUENCES = [random_tokens(150), random_tokens(33, seed=1)]
# The oracle rounds its cache too, which leaves errors of about 0.001.
TOLERANCE = 0.02
# Where two experts all but tie, even that can tip the choice, and then one token differs.
MIN_SHARE_WITH_EXPERTS = 0.99


WINDOWED = ["mistral_window", "ministral", "qwen2_window", "gpt_oss", "gemma3", "gemma4_unified"]


def share_that_matches(found):
    return sum(error < TOLERANCE for error in found) / len(found)


def errors_of(checkpoint, kernels, oracle):
    results = teacher_force(runner_for(checkpoint, kernels), SEQUENCES)
    return [
        error
        for token_ids, samples in zip(SEQUENCES, results, strict=True)
        for error in errors(samples, oracle_logprobs(oracle, token_ids, bf16_cache=True))
    ]


def matches_transformers(model, kernels):
    checkpoint = Checkpoint(model.folder)
    least = MIN_SHARE_WITH_EXPERTS if checkpoint.config.experts else 1
    return share_that_matches(errors_of(checkpoint, kernels, model.oracle)) >= least


def test_every_family_is_tested():
    """Those with an image encoder are in test_published.py."""
    names = {config["architectures"][0] for config in CONFIGS.values()}
    assert names == {name for name in FAMILIES if name.endswith("ForCausalLM")}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_matches_transformers(name, kernels, tiny_models):
    model = tiny_models[name]
    assert oracle_logprobs(model.oracle, SEQUENCES[1]).std(dim=-1).mean() > 2
    assert matches_transformers(model, kernels)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "deepseek_v3", "granite_4_h"])
def test_int16_products_match_at_most_positions(name, tiny_models):
    """They round some keys and values the other way, which the tolerance does not allow for."""
    model, kernels = tiny_models[name], CpuKernels(2, products="int16")
    assert share_that_matches(errors_of(Checkpoint(model.folder), kernels, model.oracle)) > 0.9


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("kimi_k25", with_experts(has_correction_bias=False)),
        ("kimi_k25_int4", with_experts(has_correction_bias=False)),
        ("kimi_k25", with_experts(shared_size=0)),
        ("kimi_k25", with_routing(scale=1)),
        ("kimi_k25", with_mixers(interleaved=False)),
        ("kimi_k25", with_mixers(scale=40**-0.5)),
        ("deepseek_v3", with_routing(group_count=1, top_k_groups=1)),
        ("qwen3_moe", with_routing(normalise=False)),
        ("qwen3", with_mixers(head_norms=False)),
        ("qwen2", with_mixers(qkv_bias=False)),
        ("granite_moe", with_model(residual_scale=1)),
        *((name, with_mixers(window=lambda size: size + 1)) for name in WINDOWED),
        ("qwen3_5", with_model(norm_offset=0)),
        ("qwen3_5", with_mixers(rope=lambda rope: replace(rope, size=32))),
        ("qwen3_5_moe", with_experts(shared_size=0)),
        ("qwen3_next", with_routing(normalise=False)),
        ("gpt_oss", with_mixers(has_sinks=False)),
        ("gpt_oss", with_model(activation=Activation("clamped", 1.702, 7))),
        ("glm4_moe", with_mixers(rope=lambda rope: replace(rope, size=32))),
        ("glm4_flash", with_mixers(interleaved=False)),
        ("gemma4", with_model(logit_cap=0)),
        ("gemma4", with_mixers(value_norms=False)),
        ("gemma4_moe", with_model(experts=None)),
        ("granite_4_h", with_mixers(conv_bias=False)),
        ("granite_4_h_groups", with_mixers(rope=None)),
        ("deepseek_v32", with_mixers(indexer=None)),
        ("glm5", with_mixers(indexer=lambda indexer: replace(indexer, interleaved=False))),
    ],
)
def test_a_wrong_model_does_not_match(name, spoil, tiny_models):
    checkpoint = Checkpoint(tiny_models[name].folder)
    checkpoint.config = spoil(checkpoint.config)
    found = errors_of(checkpoint, CpuKernels(2), tiny_models[name].oracle)
    assert share_that_matches(found) < 0.5


@pytest.mark.full
@pytest.mark.parametrize("name", ["kimi_k25", "kimi_k25_int4"])
def test_kimi_matches_beyond_its_original_context(name, tiny_models):
    model, token_ids, pages = tiny_models[name], random_tokens(4352), range(272)
    expected = oracle_logprobs(model.oracle, token_ids, bf16_cache=True)[4096:]

    def last_errors(checkpoint):
        runner = ModelRunner(checkpoint, CpuKernels(2), Capacity(272, 4352, 4096, 256))
        run(runner, [chunk(token_ids, 0, 4096, pages)])
        return errors(run(runner, [chunk(token_ids, 4096, 4352, pages, 256)]), expected)

    checkpoint = Checkpoint(model.folder)
    assert share_that_matches(last_errors(checkpoint)) >= MIN_SHARE_WITH_EXPERTS
    checkpoint.config = with_mixers(rope=lambda rope: replace(rope, scaling=None))(
        checkpoint.config
    )
    assert share_that_matches(last_errors(checkpoint)) < 0.5


each_kind = pytest.mark.parametrize(
    "name",
    [
        "kimi_k25_int4",
        "deepseek_v3",
        "granite_moe",
        "qwen3_moe",
        "qwen3_next",
        "gpt_oss",
        "gemma4",
        "granite_4_h",
        "glm5",
    ],
)


def first_answer(folder, kernels, sequences, seed):
    return teacher_force(runner_for(Checkpoint(folder), kernels), sequences, seed)[0]


@cache
def answer_alone(folder):
    return first_answer(folder, CpuKernels(1, "portable"), SEQUENCES[:1], 0)


@each_kind
@each_instruction_set
def test_every_path_gives_the_same_bits(name, instruction_set, tiny_models):
    folder, seed = tiny_models[name].folder, 1 + NAMES.index(instruction_set)
    kernels = CpuKernels(1 + seed, instruction_set)
    assert first_answer(folder, kernels, SEQUENCES, seed) == answer_alone(folder)


@each_kind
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


@pytest.mark.parametrize(
    ("name", "overrides", "named"),
    [
        ("mistral", {"rope_scaling": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("ministral", {"layer_types": ["chunked_attention"] * 3}, "has 'chunked_attention'"),
        ("qwen3_5", {"layer_types": ["full_attention"]}, "each of the 4 layers"),
        ("qwen3_5", {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"partial_rotary_factor": 0.1}, "an even part"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters.rope_theta"),
        ("gemma4", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "nothing to share"),
        ("gemma4", {"per_layer_config": {"2": {"head_dim": 8}}}, "same for all layers"),
        ("gemma4", {"per_layer_config": {"0": {"sliding_window": 8}}}, "0.sliding_window"),
        ("granite_4", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite_4_h", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("granite_4_h", {"mamba_proj_bias": True}, "mamba_proj_bias"),
        ("granite_4_h", {"mamba_d_head": 8}, "mamba_d_head"),
        ("glm5", {"index_topk_pattern": "SFF"}, "first layer"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "7 of 6 eligible experts"),
        ("deepseek_v3", {"n_group": 5}, "5 groups"),
        ("deepseek_v3", {"topk_group": 5}, "5 of 4 groups"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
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
