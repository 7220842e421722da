"""How far bf16 products move log-probabilities from transformers' float32.

python -m tests.benchmarks.bf16_error MODEL...

The torch reference rounds the inputs of its dense matmuls, as `--backend cpu-bf16` does, so this
runs on any processor. It reports the error of the likeliest token, and the worst of the top 20.
"""

import statistics
import sys
from dataclasses import replace

from tokenizers import Tokenizer

from staffel.runtime.model_source import fetch_model
from staffel_engine.checkpoint.checkpoint import Checkpoint
from staffel_engine.contracts.step import Capacity
from staffel_engine.kv.block_hash import blocks_for
from staffel_kernels.reference import ReferenceKernels
from tests.engine.forcing import TOLERANCE, chunk, errors, run, runner_for
from tests.support.checkpoints import reference_logprobs
from tests.support.prompts import LICENCE

TOKENS = 512


class Rounding:
    def __init__(self, matrix):
        self.matrix = matrix

    def matmul(self, out, x):
        self.matrix.matmul(out, replace(x, values=x.values.bfloat16().float()))

    def look_up(self, *arguments):
        self.matrix.look_up(*arguments)


class Bf16Products(ReferenceKernels):
    def matrix(self, *arguments):
        return Rounding(super().matrix(*arguments))

    def swiglu(self, *arguments):
        return Rounding(super().swiglu(*arguments))


def main(model):
    folder = fetch_model(model, bool)
    token_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(LICENCE).ids[:TOKENS]
    expected = reference_logprobs(folder, token_ids)
    pages = range(blocks_for(TOKENS))
    for label, kernels in ("float32", ReferenceKernels()), ("bf16", Bf16Products()):
        runner = runner_for(Checkpoint(folder), kernels, Capacity(len(pages), *[TOKENS] * 3))
        samples = run(runner, [chunk(token_ids, 0, TOKENS, pages, TOKENS)])
        for top in 1, 20:
            found = errors(samples, expected, top)
            print(
                f"{model}, {label} products, top {top}: mean {statistics.mean(found):.4f}, "
                f"worst {max(found):.3f}, {sum(e > TOLERANCE for e in found)} over {TOLERANCE}"
            )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        main(name)
