"""How a batch's time and its router's memory go with its size. This is a benchmark:

python -m tests.benchmarks.large_batch
"""

import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import openai

from tests.support import queue
from tests.support.checkpoints import SMOLLM2
from tests.support.mesh import Mesh


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def measure(mesh, count):
    client = openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="unused")
    lines = (
        queue.batch_line(mesh, str(n), f"{n}: tell me more.", user="x" * 1000) for n in range(count)
    )
    content, times = "\n".join(lines).encode(), [time.perf_counter()]
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    times.append(time.perf_counter())
    while (batch := client.batches.retrieve(batch.id)).status == "in_progress":
        time.sleep(0.2)
    times.append(time.perf_counter())
    assert client.files.content(batch.output_file_id).content.count(b"\n") == count
    submit, run, fetch = (b - a for a, b in pairwise([*times, time.perf_counter()]))
    print(
        f"{count} items, {len(content) / 1e6:.0f} MB: submitted in {submit:.1f} s, run in "
        f"{run:.1f} s ({1000 * run / count:.2f} ms each), fetched in {fetch:.1f} s; the router's "
        f"peak is {peak_megabytes(mesh.child('router')):.0f} MB",
        flush=True,
    )


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        # A forked router's memory would include torch.
        Mesh.fake(Path(folder), SMOLLM2, popen=subprocess.Popen) as mesh,
    ):
        for count in (5_000, 50_000):
            measure(mesh, count)
