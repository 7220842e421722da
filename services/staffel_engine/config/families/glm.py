"""GLM 4.5 to 4.7, which have DeepSeek's experts with GQA; 4.7 Flash and GLM 5, with its MLA too."""

from dataclasses import replace

from staffel_engine.config.families import deepseek
from staffel_engine.config.families.decoder import read_attention, read_decoder
from staffel_engine.config.fields import Fields
from staffel_engine.config.model_config import ModelConfig

_DEFAULTS = {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}


def read_glm4(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(**_DEFAULTS, partial_rotary_factor=0.5)
    attention = replace(
        read_attention(fields, partial_rope=True),
        output_bias=False,
        head_norms=fields.flag("use_qk_norm"),
    )
    return read_decoder(fields, attention, deepseek.read_experts(fields))


def read_flash(fields: Fields) -> ModelConfig:
    return deepseek.read(fields.with_defaults(**_DEFAULTS, first_k_dense_replace=1))


def read_glm5(fields: Fields) -> ModelConfig:
    fields.require("indexer_rope_interleave", True)
    config = deepseek.read_sparse(fields.with_defaults(**_DEFAULTS), is_interleaved=True)
    layers, owner = list(config.layers), 0
    for number, kind in enumerate(_read_indexer_types(fields, len(layers))):
        if kind == "full":
            owner = number
        elif number:
            layers[number] = replace(layers[number], source=owner)
        else:
            raise fields.error("indexer_types", "must give the first layer an indexer of its own")
    return replace(config, layers=tuple(layers))


def _read_indexer_types(fields: Fields, count: int) -> list[str]:
    """Read which layers have an indexer, and which share the choice of the last one that has."""
    if "indexer_types" in fields:
        return fields.kinds("indexer_types", count, "full", "shared")
    if pattern := fields.values.get(name := "index_topk_pattern"):
        if isinstance(pattern, str):
            pattern = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
        return replace(fields, values={name: pattern}).kinds(name, count, "full", "shared")
    interval = max(1, fields.count("index_topk_freq", 1, least=0))
    offset = fields.count("index_skip_topk_offset", 2, least=0)
    return ["shared" if max(n - offset + 1, 0) % interval else "full" for n in range(count)]
