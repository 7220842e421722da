"""gpt-oss: attention sinks, a window in every other layer, and biased, clamped experts."""

from dataclasses import replace

from staffel_engine.config.families.decoder import every, read_attention, read_decoder, read_windows
from staffel_engine.config.fields import Fields
from staffel_engine.config.model_config import ExpertsConfig, ModelConfig
from staffel_kernels.interface.shapes import Activation, Routing

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def read(fields: Fields) -> ModelConfig:
    if "rope_parameters" not in fields:
        fields = fields.with_values(rope_parameters=_YARN)
    fields = fields.with_defaults(
        head_dim=64,
        attention_bias=True,
        sliding_window=128,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
    )
    attention = replace(read_attention(fields), has_sinks=True)
    experts = ExpertsConfig(
        count=fields.count("num_local_experts"),
        mlp_size=fields.count("intermediate_size"),
        routing=Routing(fields.count("num_experts_per_tok"), "softmax", normalise=True),
        layers=frozenset(every(1, fields)),
        naming="gpt_oss",
    )
    config = read_decoder(fields, read_windows(fields, attention, every(2, fields)), experts)
    alpha, limit = fields.number("swiglu_alpha", 1.702), fields.number("swiglu_limit", 7)
    return replace(
        config,
        activation=Activation("clamped", alpha, limit),
        turn_end_tokens=("<|return|>", "<|call|>"),
    )
