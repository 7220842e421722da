"""Writes a model with Qwen3.5-0.8B's shape and random weights, to measure with `staffel bench`:

    python -m tests.benchmarks.hybrid_model FOLDER [FILE.gguf]

The GGUF file has the same weights in f16, for llama.cpp. Writing it needs `pip install gguf`.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.families import transformers_model
from tests.support.published import PUBLISHED
from tests.support.random_llama import write_random_model

CONFIG = PUBLISHED["Qwen3.5-0.8B"]["text_config"] | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "eos_token_id": 2,
}


def write_checkpoint(folder):
    with torch.device("meta"):
        tensors = transformers_model(CONFIG).state_dict()
    del tensors["lm_head.weight"]
    write_random_model(folder, CONFIG, [{name: (*each.shape,) for name, each in tensors.items()}])


def write_gguf(folder, path):
    import gguf

    writer, layer_count = gguf.GGUFWriter(path, "qwen35"), CONFIG["num_hidden_layers"]
    describe(writer)
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges(["Ġ a"])
    writer.add_eos_token_id(CONFIG["eos_token_id"])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, layer_count)
    for name, stored in load_file(folder / "model-0.safetensors").items():
        values = stored.float().squeeze()
        if name.endswith("A_log"):
            values = -values.exp()
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            values += 1
        if values.dim() == 2 and "conv1d" not in name:
            values = values.half()
        known = name.replace("dt_bias", "dt_proj.bias")
        writer.add_tensor(names.get_name(known, try_suffixes=(".weight", ".bias")), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def describe(writer):
    rope, head_size = CONFIG["rope_parameters"], CONFIG["head_dim"]
    for add, name in {
        writer.add_block_count: "num_hidden_layers",
        writer.add_context_length: "max_position_embeddings",
        writer.add_embedding_length: "hidden_size",
        writer.add_feed_forward_length: "intermediate_size",
        writer.add_head_count: "num_attention_heads",
        writer.add_head_count_kv: "num_key_value_heads",
        writer.add_key_length: "head_dim",
        writer.add_value_length: "head_dim",
        writer.add_ssm_conv_kernel: "linear_conv_kernel_dim",
        writer.add_ssm_state_size: "linear_key_head_dim",
        writer.add_ssm_group_count: "linear_num_key_heads",
        writer.add_ssm_time_step_rank: "linear_num_value_heads",
    }.items():
        add(CONFIG[name])
    writer.add_ssm_inner_size(CONFIG["linear_num_value_heads"] * CONFIG["linear_value_head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_size * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]))
    if len(sys.argv) > 2:
        write_gguf(Path(sys.argv[1]), Path(sys.argv[2]))
