"""Gemma 3 and 4: sliding windows in five layers of six, and a norm after each sublayer.

Gemma 4 has larger heads in its full layers, and may have experts, per-layer embeddings and layers
that share keys and values.
"""

from dataclasses import replace

from staffel_engine.config.families.decoder import (
    FULL,
    SLIDING,
    every,
    read_attention,
    read_decoder,
    read_layer_types,
    text_fields,
    with_window,
)
from staffel_engine.config.fields import Fields
from staffel_engine.config.model_config import (
    ExpertsConfig,
    GemmaConfig,
    GroupedAttentionConfig,
    ModelConfig,
)
from staffel_kernels.interface.shapes import Activation, Routing

# Published configs leave out what equals these.
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}


def read_gemma3(fields: Fields) -> ModelConfig:
    fields = text_fields(fields).with_defaults(**_DEFAULTS, sliding_window=4096, rope_theta=1e6)
    fields.require("use_bidirectional_attention", False)
    ropes, scaling = fields.section("rope_parameters"), fields.section("rope_scaling")
    for name in sorted(ropes.values.keys() - {FULL, SLIDING}):
        ropes.require(name)
    for name in (FULL, SLIDING):
        scaling.require(name)
    local_theta = fields.number("rope_local_base_freq", 10_000)
    local = ropes.section(SLIDING).with_defaults(rope_theta=local_theta)
    attentions = {
        FULL: read_attention(fields, rope=scaling.with_defaults(**ropes.section(FULL).values)),
        SLIDING: with_window(fields, read_attention(fields, rope=local)),
    }
    scale = fields.number("query_pre_attn_scalar", 256) ** -0.5
    kinds = read_layer_types(
        fields, SLIDING, every(fields.count("sliding_window_pattern", 6), fields)
    )
    mixers = [replace(attentions[kind], scale=scale, head_norms=True) for kind in kinds]
    config = _read_gemma(fields, mixers, GemmaConfig())
    return replace(config, norm_offset=1, turn_end_tokens=("<end_of_turn>",))


def read_gemma4(fields: Fields, layer_input_size: int = 256) -> ModelConfig:
    defaults = {**_DEFAULTS, "vocab_size": 262_144, "sliding_window": 512}
    fields = text_fields(fields).with_defaults(
        **defaults, hidden_size_per_layer_input=layer_input_size
    )
    fields.require("use_bidirectional_attention", "vision")  # which leaves text causal
    fields.require("rope_scaling")
    if layer_input_size := fields.count("hidden_size_per_layer_input", 0, least=0):
        fields.require("vocab_size_per_layer_input", fields.count("vocab_size"))
    kinds = [*read_layer_types(fields, SLIDING, every(6, fields))[:-1], FULL]
    mixers = [_read_gemma4_attention(fields, number, kind) for number, kind in enumerate(kinds)]
    if len(set(mixers)) > len(set(kinds)):
        raise fields.error("per_layer_config", "must be the same for all layers of a type")
    config = _read_gemma(fields, mixers, GemmaConfig(True, layer_input_size))

    layers = list(config.layers)
    own_count = len(layers) - fields.count("num_kv_shared_layers", 0, least=0)
    sources = {kind: number for number, kind in enumerate(kinds[: max(0, own_count)])}
    if len(sources) < len(set(kinds)):
        raise fields.error("num_kv_shared_layers", "leaves a type of layer nothing to share")
    for number in range(own_count, len(layers)):
        mlp_size = layers[number].mlp_size * (1 + fields.flag("use_double_wide_mlp"))
        layers[number] = replace(layers[number], mlp_size=mlp_size, source=sources[kinds[number]])
    return replace(
        config,
        layers=tuple(layers),
        experts=_read_experts(fields),
        turn_end_tokens=("<turn|>", "<|tool_response>"),
    )


def read_gemma4_unified(fields: Fields) -> ModelConfig:
    return read_gemma4(text_fields(fields).with_defaults(sliding_window=1024), layer_input_size=0)


def _read_gemma(
    fields: Fields, mixers: list[GroupedAttentionConfig], gemma: GemmaConfig
) -> ModelConfig:
    fields.require("hidden_activation", "gelu_pytorch_tanh")
    fields.require("attn_logit_softcapping")
    is_capped = "final_logit_softcapping" in fields
    return replace(
        read_decoder(fields.with_values(hidden_act=None), mixers),
        gemma=gemma,
        activation=Activation("gelu"),
        embedding_scale=fields.count("hidden_size") ** 0.5,
        logit_cap=fields.number("final_logit_softcapping") if is_capped else 0,
    )


def _read_gemma4_attention(fields: Fields, number: int, kind: str) -> GroupedAttentionConfig:
    keys_are_values = kind == FULL and fields.flag("attention_k_eq_v")
    own: dict[str, object] = {}
    if "per_layer_config" in fields:  # as transformers saves it, under numbers of equal width
        layers = fields.section("per_layer_config")
        for layer in (
            layers.section(k) for k in layers.values if k.lstrip("0") == f"{number or ''}"
        ):
            for name in layer.values.keys() - {"head_dim", "num_key_value_heads"}:
                layer.require(name)
            own |= layer.values
    elif kind == FULL:
        own["head_dim"] = fields.count("global_head_dim", 512)
        if keys_are_values and "num_global_key_value_heads" in fields:
            own["num_key_value_heads"] = fields.count("num_global_key_value_heads")
    rope = fields.section("rope_parameters").section(kind)
    rope.number("rope_theta")  # it differs by type, so there is no default
    attention = replace(
        read_attention(fields.with_values(**own), rope=rope),
        scale=1.0,
        head_norms=True,
        value_norms=True,
        keys_are_values=keys_are_values,
    )
    return attention if kind == FULL else with_window(fields, attention)


def _read_experts(fields: Fields) -> ExpertsConfig | None:
    if not fields.flag("enable_moe_block"):
        return None
    count, top_k = fields.count("num_experts"), fields.count("top_k_experts")
    routing = Routing(top_k, "softmax", normalise=True)
    if fault := routing.fault(count):
        raise fields.error("top_k_experts", f"does not fit the experts: {fault}")
    size = fields.count("moe_intermediate_size")
    return ExpertsConfig(count, size, routing, frozenset(every(1, fields)), naming="gemma")
