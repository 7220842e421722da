"""Qwen3.5 to 3.8 and Qwen3-Next: a gated delta net in most layers, gated attention in the rest.

Without images the three axes of Qwen3.5's RoPE have equal positions, so it is plain partial RoPE.
"""

from dataclasses import replace

from staffel_engine.config.families import qwen
from staffel_engine.config.families.decoder import (
    FULL,
    LINEAR,
    every,
    read_attention,
    read_conv_taps,
    read_decoder,
    read_layer_types,
    text_fields,
)
from staffel_engine.config.fields import Fields
from staffel_engine.config.model_config import ExpertsConfig, ModelConfig, RecurrentConfig


def read_dense(fields: Fields) -> ModelConfig:
    return _read(text_fields(fields), None)


def read_moe(fields: Fields) -> ModelConfig:
    text = text_fields(fields)
    for name, value in [
        ("norm_topk_prob", True),
        ("decoder_sparse_step", 1),
        ("mlp_only_layers", []),
    ]:
        text.require(name, value)
    return _read(text, _read_experts(text))


def read_next(fields: Fields) -> ModelConfig:
    return _read(fields, _read_experts(fields), is_interleaved=True)


def _read(
    fields: Fields, experts: ExpertsConfig | None, is_interleaved: bool = False
) -> ModelConfig:
    fields = fields.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    fields.require("attn_output_gate", True)
    fields.require("output_gate_type", "silu", "swish")
    fields.require("use_sliding_window", False)
    attention = replace(read_attention(fields, partial_rope=True), head_norms=True, is_gated=True)
    delta_net = RecurrentConfig(
        rule="delta",
        head_count=fields.count("linear_num_value_heads"),
        kv_head_count=fields.count("linear_num_key_heads"),
        key_size=fields.count("linear_key_head_dim"),
        value_size=fields.count("linear_value_head_dim"),
        conv_taps=read_conv_taps(fields, "linear_conv_kernel_dim"),
        is_interleaved=is_interleaved,
    )
    if delta_net.head_count % delta_net.kv_head_count:
        raise fields.error("linear_num_key_heads", "must divide linear_num_value_heads")
    full_layers = every(fields.count("full_attention_interval", 4), fields)
    kinds = read_layer_types(fields, LINEAR, full_layers)
    config = read_decoder(fields, [attention if k == FULL else delta_net for k in kinds], experts)
    return replace(config, norm_offset=1, turn_end_tokens=("<|im_end|>",))


def _read_experts(fields: Fields) -> ExpertsConfig:
    experts = qwen.read_experts(fields.with_defaults(norm_topk_prob=True))
    return replace(experts, shared_size=fields.count("shared_expert_intermediate_size"))
