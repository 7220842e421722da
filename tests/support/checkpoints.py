"""Checkpoints for tests, and what transformers computes from them."""

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CORPUS = (
    "The system tells the user and the assistant that one runner hands the baton to the next. "
    "Hello world, what is the answer to this question? Nothing is lost when they are running."
)

TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}

VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "rope_theta": {"rope_theta": 500, "rope_scaling": None},
    "rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {"rope_theta": 500.0, "rope_scaling": _LLAMA3},
    "llama3_parameters": {"rope_parameters": _LLAMA3 | {"rope_theta": 500.0}},
    "yarn": {"rope_theta": 500.0, "rope_scaling": _YARN},
    "yarn_mscale": {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    "yarn_tuned": {
        "rope_parameters": _YARN
        | {"attention_factor": 0.8, "beta_fast": 5, "beta_slow": 1.5, "truncate": False}
    },
    "multi_head": {"num_key_value_heads": None},
    "multi_query": {"num_key_value_heads": 1},
    "head_dim": {"head_dim": 32},
    "odd_sizes": {"hidden_size": 72, "intermediate_size": 101, "num_attention_heads": 6},
    "padded_vocab": {"vocab_size": 333},
    "attention_bias": {"attention_bias": True},
    "tied": {"tie_word_embeddings": True},
    "tied_with_copied_head": {"tie_word_embeddings": True, "head": "copy"},
    "tied_with_own_head": {"tie_word_embeddings": True, "head": "own"},
    "float16": {"dtype": torch.float16},
    "float32": {"dtype": torch.float32},
    "sharded": {"shard": True},
}


def build_tiny_checkpoint(
    folder: Path,
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    shard: bool = False,
    head: str | None = None,
    **config_overrides: Any,
) -> Path:
    """Write a random Llama, with a tokenizer and a chat template, and return its folder.

    `head` says what is stored as lm_head.weight: "own", "copy" (of the embedding) or "absent".
    By default it follows `tie_word_embeddings`.
    """
    config = TINY_CONFIG | config_overrides
    head = head or ("absent" if config["tie_word_embeddings"] else "own")
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: value.to(dtype) for name, value in _random_tensors(config, seed).items()}
    if head == "absent":
        del tensors["lm_head.weight"]
    elif head == "copy":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    _write_weights(folder, tensors, shard)
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {"eos_token_id": config["eos_token_id"]})
    (folder / "tokenizer.json").write_text(tiny_tokenizer_json(), encoding="utf-8")
    _write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|im_start|>",
            "eos_token": "<|im_end|>",
            "chat_template": CHAT_TEMPLATE,
        },
    )
    return folder


@cache
def tiny_tokenizer_json() -> str:
    """A byte-level BPE of 320 tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TINY_CONFIG["vocab_size"],
        special_tokens=list(CONTROL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer.to_str()


@cache
def smollm2_folder() -> Path:
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))


def reference_logprobs(
    folder: Path, token_ids: Sequence[int], bf16_cache: bool = False, last: int = 0
) -> Tensor:
    """[len, vocab] from transformers in float32. Row i is for the token after `token_ids[i]`.

    With `bf16_cache`, what it caches is rounded as Staffel's is. With `last`, only that many of the
    last rows are computed.
    """
    from transformers import DynamicCache

    class RoundingCache(DynamicCache):
        def update(self, keys, values, *arguments, **options):
            rounded = (states.bfloat16().float() for states in (keys, values))
            return super().update(*rounded, *arguments, **options)

        def update_compressed_states(self, keys, *arguments):  # a sparse indexer's
            return super().update_compressed_states(keys.bfloat16().float(), *arguments)

    model = _reference_model(folder)
    options = {"cache": RoundingCache(config=model.config)} if bf16_cache else {"use_cache": False}
    options["logits_to_keep"] = last
    with torch.no_grad():
        logits = model(torch.tensor([list(token_ids)]), **options).logits
    return logits[0].log_softmax(-1)


@lru_cache(maxsize=2)
def _reference_model(folder: Path) -> torch.nn.Module:
    # The import takes seconds, which tests that only build a checkpoint need not spend.
    from transformers import AutoModelForCausalLM, Kimi_K25ForConditionalGeneration

    is_kimi = json.loads((folder / "config.json").read_text()).get("model_type") == "kimi_k25"
    kind = Kimi_K25ForConditionalGeneration if is_kimi else AutoModelForCausalLM
    # Plain torch, and never an optimised kernel from the hub.
    return kind.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False, experts_implementation="eager"
    )


def _random_tensors(config: dict[str, Any], seed: int) -> dict[str, Tensor]:
    """Scaled so that attention is selective and the logits' standard deviation is above 2."""
    generator = torch.Generator().manual_seed(seed)
    hidden_size, mlp_size = config["hidden_size"], config["intermediate_size"]
    head_count = config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden_size // head_count
    kv_size = (config["num_key_value_heads"] or head_count) * head_size
    tensors = {}

    def linear(name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        weight = torch.randn(outputs, inputs, generator=generator)
        tensors[f"{name}.weight"] = weight * gain / inputs**0.5
        if config.get("attention_bias") and "self_attn" in name:
            tensors[f"{name}.bias"] = 0.3 * torch.randn(outputs, generator=generator)

    def norm(name: str) -> None:
        tensors[f"{name}.weight"] = 0.5 + torch.rand(hidden_size, generator=generator)

    linear("model.embed_tokens", config["vocab_size"], hidden_size, gain=2.5)
    linear("lm_head", config["vocab_size"], hidden_size, gain=2.5)
    norm("model.norm")
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        linear(f"{layer}.self_attn.q_proj", head_count * head_size, hidden_size)
        linear(f"{layer}.self_attn.k_proj", kv_size, hidden_size)
        linear(f"{layer}.self_attn.v_proj", kv_size, hidden_size)
        linear(f"{layer}.self_attn.o_proj", hidden_size, head_count * head_size, gain=0.5)
        norm(f"{layer}.post_attention_layernorm")
        linear(f"{layer}.mlp.gate_proj", mlp_size, hidden_size)
        linear(f"{layer}.mlp.up_proj", mlp_size, hidden_size)
        linear(f"{layer}.mlp.down_proj", hidden_size, mlp_size, gain=0.5)
    return tensors


def _write_weights(folder: Path, tensors: dict[str, Tensor], shard: bool) -> None:
    files = (
        [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
        if shard
        else ["model.safetensors"]
    )
    weight_map = {name: files[index % len(files)] for index, name in enumerate(tensors)}
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(part, folder / file, metadata={"format": "pt"})
    if shard:
        index = {"metadata": {}, "weight_map": weight_map}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2))


def expected_logprobs(
    folder: Path, prompt: list[int], token_ids: list[int], bf16_cache: bool = False
) -> Tensor:
    """The rows of `reference_logprobs` from which `token_ids` were chosen after the prompt."""
    return reference_logprobs(folder, prompt + token_ids[:-1], bf16_cache, last=len(token_ids))
