"""`make gpu-check` at a tiny size, on the interpreter. No real speed is measured."""

import statistics
from types import SimpleNamespace

import pytest

from tests.benchmarks import gpu
from tests.benchmarks.gpu_loads import Answer, Loads, Sizes, chat_lengths
from tests.fakes.interpreted import COMMAND
from tests.kernels.cuda.models import TINY
from tests.support import forking

CONFIG = TINY["llama"] | {"attention_bias": False, "num_hidden_layers": 1}
CONFIG |= {"max_position_embeddings": 1024}
SIZES = {"runs": 1, "answer": 2, "prompts": (4, 8), "chat_lengths": (3, 2, 4), "clients": 2}
SIZES |= {"requests": 3, "offline_requests": 2, "handed_off": 80, "even_requests": (2, 2)}
SIZES |= {"agents": 1, "turns": 2, "tools": 1, "turn_lengths": (2, 2, 2)}
PARITY = ["tests/kernels/cuda/test_benchmark.py::test_the_lengths_have_the_means_of_sharegpt"]


def test_the_lengths_have_the_means_of_sharegpt():
    sizes = Sizes()
    prompts, answers = zip(*chat_lengths(sizes.requests, *sizes.chat_lengths), strict=True)
    assert [round(statistics.mean(each)) for each in (prompts, answers)] == [230, 203]
    assert max(prompts + answers) == 1024


class Scripted(Loads):
    """Requests run one after another. A prompt's token takes 0.1 ms, and a generated one 5."""

    def __init__(self, **sizes):
        self.now = 0.0
        super().__init__(SimpleNamespace(), None, [" a"], Sizes(**sizes), lambda: self.now)

    async def _complete(self, prompt_tokens, max_tokens, **options):
        sent = self.now
        arrivals = [sent + prompt_tokens * 1e-4 + n * 5e-3 for n in range(max_tokens)]
        self.now = arrivals[-1]
        usage = {"completion_tokens": max_tokens, "total_tokens": prompt_tokens + max_tokens}
        return Answer(sent, arrivals, usage)


async def test_the_figures_follow_from_the_times(monkeypatch):
    monkeypatch.setattr("tests.benchmarks.gpu_loads.chat_lengths", lambda n, *_: [(500, 11)] * n)
    loads, check = Scripted(), gpu.Check(["stream", "prefill", "clients", "offline", "handoff"])
    for part in check.parts[:-1]:
        check.figures |= {name: round(x, 3) async for name, x in getattr(loads, part)()}
    check.faults["handoff"] = "it broke"
    assert check.table().splitlines() == [
        "                                            Measured  Published  Share",
        "One stream, tokens/s                             200        158   127%  goal 175",
        "  with top-p                                     200",
        "Prefill of 4,096, tokens/s                    10,000     26,000    38%  goal 32,000",
        "  of 32,768                                   10,000",
        "200 clients, tokens/s in and out               5,110     17,224    30%  Infire",
        "  until the last request was sent              5,110",
        "  median TTFT, ms                                 50",
        "  p99 inter-token latency, ms                      5",
        "1,000 prompts at once, output tokens/s           110     16,215     1%  SGLang",
        "Hand-off of 8,192, TTFT in ms                 failed",
        "handoff failed: it broke",
    ]


def test_parts_that_have_no_time_left_fail_at_once():
    check = gpu.Check(["parity", "handoff"], seconds=0)
    assert not check.run(CONFIG, SIZES, PARITY)
    assert check.faults == dict.fromkeys(check.parts, "no time was left for it")
    assert gpu.main(["speed"], CONFIG, SIZES, PARITY).startswith("speed is not a part")


@pytest.mark.full
def test_every_part_runs_and_a_failure_does_not_stop_the_rest(monkeypatch, capsys):
    async def ends_badly(self):
        async for figure in prefill(self):
            yield figure
        await self._complete(CONFIG["max_position_embeddings"], 1)

    prefill = Loads.prefill
    monkeypatch.setattr(Loads, "prefill", ends_badly)
    flags = ["--step-tokens=64", "--max-num-seqs=2", "--kv-cache-tokens=2048"]
    assert gpu.main(flags, CONFIG, SIZES, PARITY, command=COMMAND, popen=forking.Popen) == 1
    output = capsys.readouterr()
    _, *rows, fault = output.out.rpartition("\n\n")[2].splitlines()
    assert fault.startswith("prefill failed: HTTP 400"), output
    assert [row[:42].rstrip() for row in rows] == [row.label for row in gpu.ROWS.values()]
    assert all(float(row[42:52].replace(",", "")) >= 0 for row in rows), output
    assert "The end of decode-0.log" in output.err
