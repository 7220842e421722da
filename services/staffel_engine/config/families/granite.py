"""Granite 3's mixture-of-experts (MoE) models, and Granite 4, with or without Mamba-2 layers."""

import math
from dataclasses import replace

from staffel_engine.config.families.decoder import (
    FULL,
    LINEAR,
    every,
    read_attention,
    read_conv_taps,
    read_decoder,
)
from staffel_engine.config.fields import Fields
from staffel_engine.config.model_config import (
    ExpertsConfig,
    GroupedAttentionConfig,
    ModelConfig,
    RecurrentConfig,
)
from staffel_kernels.interface.shapes import Routing


def read_moe(fields: Fields) -> ModelConfig:
    return _with_scales(
        fields, read_decoder(fields, _read_attention(fields), _read_experts(fields))
    )


def read_hybrid(fields: Fields) -> ModelConfig:
    fields.require("position_embedding_type", "rope", "nope")
    fields.require("normalization_function", "rmsnorm")
    attention = _read_attention(fields)
    if fields.values.get("position_embedding_type") != "rope":
        attention = replace(attention, rope=None)
    count = fields.count("num_hidden_layers")
    kinds = fields.kinds("layer_types", count, "attention", "mamba", FULL, LINEAR)
    mixers = [attention if k in ("attention", FULL) else _read_mamba(fields) for k in kinds]
    experts = None
    if fields.count("num_local_experts", least=0):
        shared_size = fields.count("shared_intermediate_size")
        experts = replace(_read_experts(fields), shared_size=shared_size)
    config = read_decoder(fields, mixers, experts, "shared_intermediate_size")
    return _with_scales(fields, replace(config, is_mlp_fused=True))


def _read_attention(fields: Fields) -> GroupedAttentionConfig:
    return replace(read_attention(fields), scale=fields.number("attention_multiplier", 1))


def _read_mamba(fields: Fields) -> RecurrentConfig:
    fields.require("mamba_proj_bias", False)
    fields.require("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
    head_count, group_count = fields.count("mamba_n_heads"), fields.count("mamba_n_groups", 1)
    size, rest = divmod(fields.count("mamba_expand", 2) * fields.count("hidden_size"), head_count)
    if rest or head_count % group_count:
        raise fields.error("mamba_n_heads", "must divide the inner size, and fill equal groups")
    fields.require("mamba_d_head", size, "auto")
    return RecurrentConfig(
        rule="mamba2",
        head_count=head_count,
        kv_head_count=group_count,
        key_size=fields.count("mamba_d_state", 256),
        value_size=size,
        conv_taps=read_conv_taps(fields, "mamba_d_conv"),
        conv_bias=fields.flag("mamba_conv_bias", True),
    )


def _read_experts(fields: Fields) -> ExpertsConfig:
    return ExpertsConfig(
        count=fields.count("num_local_experts"),
        mlp_size=fields.count("intermediate_size"),
        routing=Routing(fields.count("num_experts_per_tok"), "softmax", normalise=True),
        layers=frozenset(every(1, fields)),
        naming="granite",
    )


def _with_scales(fields: Fields, config: ModelConfig) -> ModelConfig:
    return replace(
        config,
        embedding_scale=fields.number("embedding_multiplier", 1),
        residual_scale=fields.number("residual_multiplier", 1),
        logit_scale=1 / fields.number("logits_scaling", 1),
    )
