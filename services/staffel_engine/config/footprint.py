"""Estimates a shard's weight memory and its cost per token, from the config alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from staffel_engine.config.layout import Shard
from staffel_engine.config.model_config import (
    ExpertsConfig,
    GroupedAttentionConfig,
    LatentAttentionConfig,
    ModelConfig,
    RecurrentConfig,
)
from staffel_kernels.interface.shapes import INPUT_RUN

PACKED_BYTES = 1.54  # 12 bits, and an allowance for outliers and for the bases on a GPU


@dataclass(frozen=True)
class Footprint:
    """The weights of one shard, not counting norms and biases."""

    held_bytes: int
    read_bytes: float  # for one token, on average
    layer_weights: float  # that one token is multiplied with, on average
    head_weights: int


class _Matrix(NamedTuple):
    """A rank's slice of one matrix, or of several alike."""

    modules: str  # those that it joins, with spaces between; none if it is never quantised
    outputs: int
    inputs: int
    all_inputs: int = 0  # if the inputs are sliced
    used_share: float = 1  # by one token, on average


def footprint(shard: Shard, value_bytes: float | None = None) -> Footprint:
    config, quantisation = shard.config, shard.config.quantisation
    plain_bytes = value_bytes or config.value_bytes

    def size(matrix: _Matrix, prefix: str = "") -> float:
        if quantisation and matrix.inputs % INPUT_RUN == 0:
            schemes = {quantisation.scheme_of(prefix + name) for name in matrix.modules.split()}
            if len(schemes) == 1 and (scheme := schemes.pop()):
                all_inputs = matrix.all_inputs or matrix.inputs
                return matrix.outputs * scheme.bytes_per_output(matrix.inputs, all_inputs)
        return matrix.outputs * matrix.inputs * plain_bytes

    matrices = [(m, size(m, f"layers.{n}.")) for n in shard.layers for m in _matrices(n, shard)]
    rows = len(shard.vocab) * shard.is_last_stage
    head_bytes = size(_Matrix("" if config.tied_head else "lm_head", rows, config.hidden_size))
    has_own_table = shard.needs_embedding and not (config.tied_head and shard.is_last_stage)
    layer_inputs = len(shard.layers) * (config.gemma.layer_input_size if config.gemma else 0)
    tables = len(shard.vocab) * (config.hidden_size * has_own_table + layer_inputs)
    if config.vision and shard.is_first_stage:  # no token reads it either
        tables += config.vision.weight_count(config.hidden_size)
    return Footprint(
        held_bytes=round(sum(each for _, each in matrices) + head_bytes + tables * plain_bytes),
        read_bytes=sum(each * matrix.used_share for matrix, each in matrices) + head_bytes,
        layer_weights=sum(m.outputs * m.inputs * m.used_share for m, _ in matrices),
        head_weights=rows * config.hidden_size,
    )


def break_even_tokens(config: ModelConfig) -> int:
    """The position at which a token's attention takes as many operations as its matmuls."""
    per_position = sum(layer.mixer.weights_per_position for layer in config.layers)
    return max(1, int(footprint(Shard(config)).layer_weights) // max(1, per_position))


def rope_bytes(config: ModelConfig, context_tokens: int) -> int:
    """The size of the cos/sin caches."""
    return sum(rope.size for rope in config.ropes) * context_tokens * 4


def _matrices(number: int, shard: Shard) -> Iterator[_Matrix]:
    config, layer = shard.config, shard.config.layers[number]
    match mixer := layer.mixer:
        case GroupedAttentionConfig():
            yield from _attention(mixer, shard, layer.source is None)
        case RecurrentConfig():
            yield from _recurrent(mixer, shard)
        case LatentAttentionConfig():
            yield from _latent_attention(mixer, shard, layer.source is None)
    if layer.mlp_size:
        yield from _mlp("shared_mlp" if config.is_mlp_fused else "mlp", layer.mlp_size, shard)
    if experts := config.experts_of(number):
        yield from _experts(experts, shard)
    if config.gemma:
        yield _Matrix("", 3 * config.gemma.layer_input_size, config.hidden_size)


def _mlp(module: str, size: int, shard: Shard) -> Iterator[_Matrix]:
    hidden_size, units = shard.config.hidden_size, len(shard.units(size))
    gate_up, down = _projections(module, shard.config.is_mlp_fused)
    yield _Matrix(gate_up, 2 * units, hidden_size)
    yield _Matrix(down, hidden_size, units, size)


def _experts(experts: ExpertsConfig, shard: Shard) -> Iterator[_Matrix]:
    """All experts of a layer are taken to be quantised as the first is."""
    hidden_size, (module, _, shared) = shard.config.hidden_size, experts.modules
    count, units = map(len, shard.experts(experts))
    is_fused, share = experts.naming == "granite", experts.routing.top_k / experts.count
    gate_up, down = _projections(module if is_fused else f"{module}.experts.0".strip("."), is_fused)
    yield _Matrix(gate_up, count * 2 * units, hidden_size, used_share=share)
    yield _Matrix(down, count * hidden_size, units, experts.mlp_size, share)
    yield _Matrix("", experts.count, hidden_size)
    if experts.shared_size:
        yield from _mlp(shared, experts.shared_size, shard)


def _projections(module: str, is_fused: bool) -> tuple[str, str]:
    if is_fused:
        return f"{module}.input_linear", f"{module}.output_linear"
    return f"{module}.gate_proj {module}.up_proj", f"{module}.down_proj"


def _attention(mixer: GroupedAttentionConfig, shard: Shard, owns_kv: bool) -> Iterator[_Matrix]:
    hidden_size, size = shard.config.hidden_size, mixer.head_size
    queries, keys = len(shard.heads(mixer)) * size, len(shard.kv_heads(mixer)) * size * owns_kv
    letters = "qkv"[: 1 + owns_kv * (2 - mixer.keys_are_values)]
    modules = " ".join(f"self_attn.{letter}_proj" for letter in letters)
    yield _Matrix(modules, (1 + mixer.is_gated) * queries + 2 * keys, hidden_size)
    yield _Matrix("self_attn.o_proj", hidden_size, queries, mixer.head_count * size)


def _recurrent(mixer: RecurrentConfig, shard: Shard) -> Iterator[_Matrix]:
    hidden_size, heads = shard.config.hidden_size, len(shard.heads(mixer))
    values, keys = heads * mixer.value_size, len(shard.kv_heads(mixer)) * mixer.key_size
    module, suffixes = "mamba", ["", "", ""]
    if mixer.rule == "delta":
        module = "linear_attn"
        suffixes = ["_qkvz", "_qkvz", "_ba"] if mixer.is_interleaved else ["_qkv", "_z", "_a"]
    widths = 2 * keys + values, values, heads * (1 + (mixer.rule == "delta"))
    for suffix, width in zip(suffixes, widths, strict=True):
        yield _Matrix(f"{module}.in_proj{suffix}", width, hidden_size)
    yield _Matrix(f"{module}.out_proj", hidden_size, values, mixer.head_count * mixer.value_size)


def _latent_attention(
    mixer: LatentAttentionConfig, shard: Shard, owns_indexer: bool
) -> Iterator[_Matrix]:
    """Every rank of a stage has the projections into the two bottlenecks whole, and the indexer."""
    hidden_size, heads, rank = shard.config.hidden_size, len(shard.heads(mixer)), mixer.query_rank
    queries = heads * (mixer.nope_size + mixer.rope.size)
    if rank:
        yield _Matrix("self_attn.q_a_proj", rank, hidden_size)
    yield _Matrix(
        "self_attn.q_b_proj" if rank else "self_attn.q_proj", queries, rank or hidden_size
    )
    yield _Matrix("self_attn.kv_a_proj_with_mqa", mixer.latent_size + mixer.rope.size, hidden_size)
    yield _Matrix("", heads * (mixer.nope_size + mixer.value_size), mixer.latent_size)
    values = heads * mixer.value_size, mixer.head_count * mixer.value_size
    yield _Matrix("self_attn.o_proj", hidden_size, *values)
    if (indexer := mixer.indexer) and owns_indexer:
        yield _Matrix("self_attn.indexer.wq_b", indexer.head_count * indexer.head_size, rank or 0)
        yield _Matrix("self_attn.indexer.wk", indexer.head_size, hidden_size)
        yield _Matrix("", indexer.head_count, hidden_size)
