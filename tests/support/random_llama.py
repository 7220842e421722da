"""Writes a model's folder with random weights and a made-up vocabulary, without a network."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice, product
from string import ascii_lowercase

from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.kernels.cuda.models import RandomCheckpoint
from tests.support.checkpoints import CONTROL_TOKENS

_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_WRITERS = 4
_CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n"
)


def words_of(config):
    """The words that are one token each, with the space before them."""
    spellings = (s for size in count(1) for s in product(ascii_lowercase, repeat=size))
    word_count = config["vocab_size"] - len(CONTROL_TOKENS) - len(_BYTES)
    return [" " + "".join(letters) for letters in islice(spellings, word_count)]


def write_random_llama(folder, config):
    return write_random_model(folder, config, _shapes(config))


def write_random_model(folder, config, file_shapes):
    """`file_shapes` has, for each file, its tensors' shapes by their names."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": CONTROL_TOKENS[-1]}))
    _tokenizer(config).save(str(folder / "tokenizer.json"))
    checkpoint = RandomCheckpoint(config)
    files = {f"model-{n}.safetensors": shapes for n, shapes in enumerate(file_shapes)}

    def made_up(name, shape):
        checkpoint.check(name, shape, ())
        return checkpoint.read(name, list(map(range, shape)))

    def write(file):
        save_file(
            {name: made_up(name, shape) for name, shape in files[file].items()}, folder / file
        )

    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(write, files))
    index = {"weight_map": {name: file for file, shapes in files.items() for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _tokenizer(config):
    tokens = [*CONTROL_TOKENS, *_BYTES, *(word.replace(" ", "Ġ") for word in words_of(config))]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    # As in Llama 3's tokenizer, a word that is in the vocabulary needs no merges.
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    return tokenizer


def _shapes(config):
    """Yield each file's tensors."""
    width, inner, vocab_size = (config[f"{n}_size"] for n in ("hidden", "intermediate", "vocab"))
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    yield {"model.embed_tokens.weight": (vocab_size, width)}
    yield {"lm_head.weight": (vocab_size, width), "model.norm.weight": (width,)}
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    for index in range(config["num_hidden_layers"]):
        yield {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
