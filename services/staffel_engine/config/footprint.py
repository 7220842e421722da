"""Estimates a shard's weight memory and its cost per token, from the config alone."""

from dataclasses import dataclass

from staffel_engine.config.layout import Shard
from staffel_engine.config.model_config import (
    GroupedAttentionConfig,
    LatentAttentionConfig,
    LayerConfig,
    ModelConfig,
    RecurrentConfig,
)
from staffel_kernels.interface.shapes import INT4_GROUP

_INT4_BYTES = 0.5 + 2 / INT4_GROUP  # a nibble, and a share of a bf16 scale
PACKED_BYTES = 1.52  # 12 bits, and an allowance for outliers


@dataclass(frozen=True)
class Footprint:
    """The weights of one shard, not counting norms and biases."""

    held_bytes: int
    read_bytes: float  # for one token, on average
    layer_weights: float  # that one token is multiplied with, on average
    head_weights: int


def footprint(shard: Shard, value_bytes: float | None = None) -> Footprint:
    config = shard.config
    value_bytes = value_bytes or config.value_bytes
    dense, routed, active_share = 0, 0, 0.0
    for number in shard.layers:
        layer = config.layers[number]
        dense += _mixer_weights(layer, shard)
        dense += 3 * config.hidden_size * len(shard.split(layer.mlp_size))
        if experts := config.experts_of(number):
            numbers, units = shard.experts(experts)
            routed += 3 * config.hidden_size * len(units) * len(numbers)
            active_share = experts.routing.top_k / experts.count
            dense += config.hidden_size * (
                experts.count + 3 * len(shard.split(experts.shared_size))
            )
    layer_inputs = len(shard.layers) * (config.gemma.layer_input_size if config.gemma else 0)
    dense += 3 * config.hidden_size * layer_inputs
    table = len(shard.vocab) * config.hidden_size
    table_count = shard.needs_embedding + shard.is_last_stage
    if config.tied_head:
        table_count = min(table_count, 1)
    tables = table * table_count + len(shard.vocab) * layer_inputs
    head = table * shard.is_last_stage
    is_int4 = config.experts and config.experts.is_int4
    routed_bytes = routed * (_INT4_BYTES if is_int4 else value_bytes)
    return Footprint(
        held_bytes=round((dense + tables) * value_bytes + routed_bytes),
        read_bytes=(dense + head) * value_bytes + routed_bytes * active_share,
        layer_weights=dense + routed * active_share,
        head_weights=head,
    )


def break_even_tokens(config: ModelConfig) -> int:
    """The position at which a token's attention takes as many operations as its matmuls."""
    per_position = sum(layer.mixer.weights_per_position for layer in config.layers)
    return max(1, int(footprint(Shard(config)).layer_weights) // max(1, per_position))


def rope_bytes(config: ModelConfig, context_tokens: int) -> int:
    """The size of the cos/sin caches."""
    return sum(rope.size for rope in config.ropes) * context_tokens * 4


def _mixer_weights(layer: LayerConfig, shard: Shard) -> int:
    mixer, hidden_size = layer.mixer, shard.config.hidden_size
    heads, kv_heads = len(shard.heads(mixer)), len(shard.kv_heads(mixer))
    match mixer:
        case GroupedAttentionConfig():
            own_kv_heads = kv_heads * (layer.source is None)
            return ((2 + mixer.is_gated) * heads + 2 * own_kv_heads) * mixer.head_size * hidden_size
        case RecurrentConfig():
            per_head = 3 * mixer.value_size + 1 + (mixer.rule == "delta")
            return (heads * per_head + 2 * kv_heads * mixer.key_size) * hidden_size
        case LatentAttentionConfig():
            return _latent_weights(mixer, heads, hidden_size, layer.source is None)


def _latent_weights(
    attention: LatentAttentionConfig, heads: int, hidden_size: int, owns_indexer: bool
) -> int:
    # Every rank of a stage has the projections into the two bottlenecks whole, and the indexer.
    whole = hidden_size * (
        (attention.query_rank or 0) + attention.latent_size + attention.rope.size
    )
    if (indexer := attention.indexer) and owns_indexer:
        whole += (attention.query_rank or 0) * indexer.head_count * indexer.head_size
        whole += hidden_size * (indexer.head_count + indexer.head_size)
    per_head = (
        (attention.query_rank or hidden_size) * (attention.nope_size + attention.rope.size)
        + attention.latent_size * (attention.nope_size + attention.value_size)
        + attention.value_size * hidden_size
    )
    return whole + heads * per_head
