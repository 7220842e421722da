"""Qwen2 and Qwen2.5, Qwen3, and Qwen3's mixture-of-experts (MoE) models."""

from dataclasses import replace

from staffel_engine.config.families.decoder import every, read_attention, read_decoder, read_windows
from staffel_engine.config.fields import Fields
from staffel_engine.config.model_config import ExpertsConfig, GroupedAttentionConfig, ModelConfig
from staffel_kernels.interface.shapes import Routing


def read_qwen2(fields: Fields) -> ModelConfig:
    attention = replace(read_attention(fields), qkv_bias=True, output_bias=False)
    return read_decoder(fields, _read_windows(fields, attention))


def read_qwen3(fields: Fields) -> ModelConfig:
    attention = replace(read_attention(fields.with_defaults(head_dim=128)), head_norms=True)
    return read_decoder(fields, _read_windows(fields, attention))


def read_qwen3_moe(fields: Fields) -> ModelConfig:
    attention = replace(read_attention(fields), head_norms=True)
    # As in transformers, the window is in all layers or in none.
    windows = fields.with_values(max_window_layers=0, layer_types=None)
    return read_decoder(fields, _read_windows(windows, attention), read_experts(fields))


def read_experts(fields: Fields) -> ExpertsConfig:
    sparse_layers = every(fields.count("decoder_sparse_step", 1), fields)
    return ExpertsConfig(
        count=fields.count("num_local_experts" if "num_local_experts" in fields else "num_experts"),
        mlp_size=fields.count("moe_intermediate_size"),
        routing=Routing(
            fields.count("num_experts_per_tok"), "softmax", fields.flag("norm_topk_prob")
        ),
        layers=frozenset(sparse_layers) - fields.ids("mlp_only_layers"),
        naming="qwen",
    )


def _read_windows(
    fields: Fields, attention: GroupedAttentionConfig
) -> list[GroupedAttentionConfig]:
    fields = fields.with_defaults(sliding_window=4096)
    if not (fields.flag("use_sliding_window") and "sliding_window" in fields):
        return [attention] * fields.count("num_hidden_layers")
    return read_windows(fields, attention, range(fields.count("max_window_layers", 28, least=0)))
