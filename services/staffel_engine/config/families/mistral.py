"""Mistral and Ministral, which are Llama with a sliding window in all, some or no layers."""

from dataclasses import replace

from staffel_engine.config.families.decoder import every, read_attention, read_decoder, read_windows
from staffel_engine.config.fields import Fields
from staffel_engine.config.model_config import ModelConfig


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(sliding_window=4096)  # a null turns the window off
    attention = replace(read_attention(fields), qkv_bias=False, output_bias=False)
    full_layers = () if "sliding_window" in fields else every(1, fields)
    return read_decoder(fields, read_windows(fields, attention, full_layers))
