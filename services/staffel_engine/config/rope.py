"""The settings of rotary position embeddings (RoPE) and their scaling, read and checked."""

import math
from dataclasses import dataclass

from staffel_engine.config.fields import Fields


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_context_tokens: int
    low_frequency_factor: float
    high_frequency_factor: float


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_context_tokens: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    size: int  # of the part of a head that is rotated
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None = None
    # With proportional RoPE, frequencies and pairs are those of a head of this size, of which only
    # the first size / 2 pairs turn.
    full_size: int = 0


def rope_section(fields: Fields) -> Fields:
    # Where a file has both forms, transformers follows the older one.
    return fields.section(
        "rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters"
    )


def read_rope(
    fields: Fields, head_size: int, may_be_partial: bool = False, rope: Fields | None = None
) -> RopeConfig:
    """`rope` is the section to read, if it is not the config's only one."""
    rope = rope or rope_section(fields)
    rope.require("llama_4_scaling_beta", 0)
    theta = rope.number("rope_theta", fields.number("rope_theta", 10_000))
    if theta <= 1:
        raise fields.error("rope_theta", f"must be above 1, not {theta}")
    kind = rope.text("rope_type", rope.text("type", "default"))
    size = _rotated_size(fields, rope, head_size, may_be_partial or kind == "proportional")
    context_tokens = fields.count("max_position_embeddings")
    original = rope.count("original_max_position_embeddings", context_tokens)
    match kind:
        case "default":
            return RopeConfig(theta, size)
        case "linear":
            return RopeConfig(theta, size, LinearScaling(rope.number("factor")))
        case "llama3":
            return RopeConfig(theta, size, _read_llama3(rope, original))
        case "yarn":
            return RopeConfig(theta, size, _read_yarn(rope, original, context_tokens))
        case "proportional":
            return RopeConfig(theta, size, LinearScaling(rope.number("factor", 1)), head_size)
    supported = "default, linear, llama3, yarn, proportional"
    raise rope.error("rope_type", f"is {kind!r}; supported: {supported}")


def _rotated_size(fields: Fields, rope: Fields, head_size: int, may_be_partial: bool) -> int:
    name = "partial_rotary_factor"
    source = rope if name in rope else fields
    size = int(head_size * source.number(name, 1))
    if size != head_size and not may_be_partial:
        raise source.error(name, "is not supported in this architecture")
    if size % 2 or not 0 < size <= head_size:
        raise source.error(name, f"must leave an even part of a head's {head_size}, not {size}")
    return size


def _read_llama3(rope: Fields, original_context_tokens: int) -> Llama3Scaling:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.error("high_freq_factor", "must be above low_freq_factor")
    return Llama3Scaling(rope.number("factor"), original_context_tokens, low, high)


def _read_yarn(rope: Fields, original_context_tokens: int, context_tokens: int) -> YarnScaling:
    factor = rope.number("factor", context_tokens / original_context_tokens)
    growth = 0.1 * math.log(max(factor, 1))
    attention_factor = 1 + growth
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        wanted, applied_elsewhere = rope.number("mscale"), rope.number("mscale_all_dim")
        attention_factor = (1 + growth * wanted) / (1 + growth * applied_elsewhere)
    return YarnScaling(
        factor=factor,
        original_context_tokens=original_context_tokens,
        beta_fast=rope.number("beta_fast", 32),
        beta_slow=rope.number("beta_slow", 1),
        truncate=rope.flag("truncate", True),
        attention_factor=rope.number("attention_factor", attention_factor),
    )
