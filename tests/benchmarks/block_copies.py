"""What saving and fetching KV blocks costs a GPU worker's host, at Llama 3.1 8B's block size.

`python -m tests.benchmarks.block_copies`. The store client, the copier and kv-transfer are real.
The device is a stand-in that does nothing, so launches and PCIe cost nothing here.
"""

import json
import os
import socket
import statistics
import tempfile
import time
from math import inf
from pathlib import Path
from types import SimpleNamespace

from staffel.net.credentials import Credentials
from staffel_engine.contracts.store import MAX_SAVE_BLOCKS, Fetch, Save
from staffel_kernels.cuda import TritonKernels
from staffel_kernels.interface.shapes import AttentionShape
from staffel_services.worker.store.client import StoreClient
from staffel_services.worker.store.link import StoreFinder
from tests.fakes.timed_device import TimedDevice
from tests.support.mesh import Mesh

SHAPE, ROUNDS = AttentionShape(32, 32, 8, 128), 40


def timed(call):
    started, used = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - started, time.process_time() - used


def one_round(client):
    hashes = tuple(os.urandom(32) for _ in range(MAX_SAVE_BLOCKS))
    copy = 0, {}, 0, hashes, tuple(range(MAX_SAVE_BLOCKS))

    def fetch():
        assert len(client.fetch(Fetch(*copy, inf)).tiers) == MAX_SAVE_BLOCKS

    return timed(lambda: client.save(Save(*copy))), timed(fetch)


def main(folder):
    cache = TritonKernels(TimedDevice()).kv_cache(SHAPE, MAX_SAVE_BLOCKS)
    runner = SimpleNamespace(blocks=[cache.blocks])
    with Mesh.fake(folder, f"--store-bytes={1 << 30}", "--disk-bytes=0") as mesh:
        endpoints, node = mesh.run_folder / "endpoints.json", socket.gethostname()
        client = StoreClient(StoreFinder(endpoints, node, Credentials(mesh.token)), runner)
        rounds = [one_round(client) for _ in range(ROUNDS)]
    for name, times in zip(("save", "fetch"), zip(*rounds, strict=True), strict=True):
        wall, cpu = (statistics.median(each) / MAX_SAVE_BLOCKS for each in zip(*times, strict=True))
        print(
            json.dumps({name: {"blocks_per_second": round(1 / wall), "cpu_us": round(cpu * 1e6)}})
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
