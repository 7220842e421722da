"""How far each kind of products on a CPU moves log-probabilities from transformers' float32.

python -m tests.benchmarks.products_error MODEL...

For each model it reports the error of the likeliest token, and the worst of the top 20. It then
counts the families whose small checkpoints stay within the tolerance of their test.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer

from staffel.runtime.model_source import fetch_model
from staffel_engine.checkpoint.checkpoint import Checkpoint
from staffel_engine.contracts.step import Capacity
from staffel_engine.kv.block_hash import blocks_for
from staffel_kernels.cpu import CpuKernels, has_bf16_dot
from tests.engine.forcing import TOLERANCE, chunk, errors, run, runner_for
from tests.engine.models.test_families import matches_transformers
from tests.support.checkpoints import reference_logprobs
from tests.support.families import CONFIGS, TinyModels
from tests.support.prompts import LICENCE

TOKENS = 512
PRODUCTS = ["float32", "int16", *["bf16"] * has_bf16_dot()]


def report_model(model):
    folder = fetch_model(model, bool)
    token_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(LICENCE).ids[:TOKENS]
    expected = reference_logprobs(folder, token_ids)
    pages = range(blocks_for(TOKENS))
    for products in PRODUCTS:
        kernels = CpuKernels(2, products=products)
        runner = runner_for(Checkpoint(folder), kernels, Capacity(len(pages), *[TOKENS] * 3))
        samples = run(runner, [chunk(token_ids, 0, TOKENS, pages, TOKENS)])
        for top in 1, 20:
            found = errors(samples, expected, top)
            print(
                f"{model}, {products} products, top {top}: mean {statistics.mean(found):.4f}, "
                f"worst {max(found):.3f}, {sum(e > TOLERANCE for e in found)} over {TOLERANCE}"
            )


def report_families(models):
    for products in PRODUCTS:
        kernels = CpuKernels(2, products=products)
        count = sum(matches_transformers(models[name], kernels) for name in CONFIGS)
        print(f"{products} products: {count} of {len(CONFIGS)} small checkpoints match")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        report_model(name)
    with tempfile.TemporaryDirectory() as root:
        report_families(TinyModels(Path(root)))
