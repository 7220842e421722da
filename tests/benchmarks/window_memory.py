"""The pages that one request holds as its context grows, in a small model with gpt-oss's layers.

python -m tests.benchmarks.window_memory
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.families import CONFIGS, build
from tests.support.mesh import Mesh, fresh_prompt

CONFIG = CONFIGS["gpt_oss"] | {"sliding_window": 128, "max_position_embeddings": 131_072}
NAMES = "pinned_blocks", "pinned_state_blocks"


def most_held(mesh, length):
    """Sample the worker's status while it prefills and decodes, and return the highest counts."""
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(mesh.complete, fresh_prompt(length, length, 300), 1000)
        samples = []
        while not answer.done():
            samples += mesh.status("decode")
            time.sleep(0.02)
    assert len(answer.result().token_ids) == 1000
    mesh.wait_until_idle()
    return [max(sample[name] for sample in samples) for name in NAMES]


def main():
    with tempfile.TemporaryDirectory() as name:
        model = build(Path(name, "model"), CONFIG)
        # Without a store, since a save holds pages until it ends.
        flags = "--prefill=0", "--draft-tokens=0", "--store-bytes=0", "--disk-bytes=0"
        with Mesh.forked(Path(name), model.folder, *flags) as mesh:
            for length in (1000, 8000, 64_000):
                full, windowed = most_held(mesh, length)
                print(f"{length} tokens: {full} pages for full layers, {windowed} for windows")


if __name__ == "__main__":
    main()
