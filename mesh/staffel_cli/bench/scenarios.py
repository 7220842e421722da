"""The loads that the benchmark puts on a server."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

from staffel_cli.bench import metrics
from staffel_cli.bench.agents import agents
from staffel_cli.bench.neighbours import noisy_neighbour
from staffel_cli.bench.outcome import ScenarioOutcome, served
from staffel_cli.bench.pressure import beside_a_queue, overload
from staffel_cli.bench.prompts import copy_prompt, prose_prompt, token_prompt
from staffel_cli.bench.targets import Call, Prompt, Target


@dataclass(frozen=True)
class Bound:
    """Whether memory or compute bounds a scenario's throughput, and the work of a token."""

    by: Literal["memory", "compute"]
    context_tokens: int  # on average
    samples_every_token: bool = True


@dataclass(frozen=True)
class Scenario:
    summary: str
    run: Callable[[Target], Awaitable[ScenarioOutcome]]
    headline: str = "tokens_per_second"
    bound: Bound | None = None


async def _decode(
    target: Target,
    prompt: Callable[[], Prompt],
    streams: int,
    tokens: int,
    temperature: float | None = 0,
) -> ScenarioOutcome:
    requests = (target.complete(prompt(), tokens, temperature) for _ in range(streams))
    calls = served(await asyncio.gather(*requests))
    if (rate := metrics.steady_tokens_per_second(calls)) is None:
        seconds = max(call.arrivals[-1] for call in calls) - calls[0].sent
        note = "the streams did not run together, so the rate includes their wait and prompts"
        return ScenarioOutcome(calls, {"tokens_per_second": streams * tokens / seconds}, note=note)
    if streams == 1 and tokens > 1.2 * len(calls[0].arrivals):
        note = "tokens came several at a time, as with speculation"
        return ScenarioOutcome(calls, {"tokens_per_second": rate}, ("share_of_limit",), note)
    return ScenarioOutcome(calls, {"tokens_per_second": rate})


async def _prefill(target: Target, tokens: int) -> ScenarioOutcome:
    [call] = served([await target.complete(token_prompt(tokens), 1)])
    return ScenarioOutcome(
        [call], {"tokens_per_second": tokens / metrics.first_token_seconds(call)}
    )


async def _cached(target: Target, requests: int) -> ScenarioOutcome:
    history = token_prompt(2000)
    served([await target.complete(history, 1)])
    turns = (target.complete(history + token_prompt(32), 1) for _ in range(requests))
    return ScenarioOutcome(served(await asyncio.gather(*turns)))


async def _one_by_one(target: Target) -> ScenarioOutcome:
    return ScenarioOutcome(served([await target.complete(token_prompt(16), 1) for _ in range(200)]))


async def disturbed(
    target: Target, arrivals: int = 10, interval_seconds: float = 8
) -> ScenarioOutcome:
    """Report the streams' inter-token latency and output, and the long prompts' TTFT."""

    async def keep_streaming(calls: list[Call]) -> None:
        # Starting over keeps a fast server's contexts from growing longer than a slow one's.
        while not (calls and calls[-1].error):
            calls.append(Call())
            await target.complete(token_prompt(4), 512, call=calls[-1])

    async def arrive(number: int) -> Call:
        await asyncio.sleep((number + 0.25) * interval_seconds)
        return await target.complete(token_prompt(1500), 1)

    streams: list[list[Call]] = [[] for _ in range(4)]
    async with asyncio.TaskGroup() as group:
        streamers = [group.create_task(keep_streaming(calls)) for calls in streams]
        started = time.perf_counter()
        prompts = await asyncio.gather(*map(arrive, range(arrivals)))
        await asyncio.sleep(started + (arrivals + 0.25) * interval_seconds - time.perf_counter())
        ended = time.perf_counter()
        for streamer in streamers:
            streamer.cancel()
    latencies, tokens = list[float](), 0.0
    for calls in map(served, streams):
        # The wait on starting over counts, and so does a stall that is still going on.
        times = [arrival for call in calls for arrival in call.arrivals] or [started]
        latencies += [later - earlier for earlier, later in pairwise([*times, ended])]
        tokens += sum(call.output_tokens for call in calls)
    figures = metrics.spread("gap", latencies) | {
        "output_tokens_per_second": tokens / (ended - started)
    }
    return ScenarioOutcome(served(prompts), figures, left_out=("goodput_per_second",))


def _streams(
    count: int, prompt_tokens: int = 16, tokens: int = 128, temperature: float | None = 0
) -> Scenario:
    prompt = partial(token_prompt, prompt_tokens)
    sampling = ", with the server's default sampling" if temperature is None else ""
    return Scenario(
        f"{count} x {tokens} tokens after a {prompt_tokens}-token prompt{sampling}",
        partial(_decode, prompt=prompt, streams=count, tokens=tokens, temperature=temperature),
        bound=Bound("memory" if count == 1 else "compute", prompt_tokens + tokens // 2),
    )


def _prompt(tokens: int) -> Scenario:
    return Scenario(
        f"A {tokens}-token prompt, up to its first token",
        partial(_prefill, tokens=tokens),
        bound=Bound("compute", tokens // 2, samples_every_token=False),
    )


SCENARIOS = {
    "decode-1": _streams(1, tokens=256),
    "decode-1-long": _streams(1, prompt_tokens=2000),
    "decode-1-sampled": _streams(1, tokens=256, temperature=None),
    "decode-4": _streams(4, prompt_tokens=4, tokens=512),
    "decode-8": _streams(8),
    "decode-32": _streams(32),
    "decode-200": _streams(200, tokens=512),
    "prefill-1000": _prompt(1000),
    "prefill-4000": _prompt(4000),
    "cached-1": Scenario(
        "32 new tokens on a cached 2000", partial(_cached, requests=1), "first_token_max_ms"
    ),
    "cached-4": Scenario(
        "4 x 32 new tokens on a cached 2000", partial(_cached, requests=4), "first_token_max_ms"
    ),
    "disturbed": Scenario("4 streams, and a 1500-token prompt every 8 s", disturbed, "gap_p99_ms"),
    "agent": Scenario("4 coding agents with tools, 6 turns each", agents, "turns_per_minute"),
    "copy": Scenario(
        "256 tokens that copy code from the prompt",
        partial(_decode, prompt=copy_prompt, streams=1, tokens=256),
    ),
    "prose": Scenario(
        "256 tokens of a story at temperature 0.8",
        partial(_decode, prompt=prose_prompt, streams=1, tokens=256, temperature=0.8),
    ),
    "overload": Scenario("Arrivals at up to five times the capacity", overload, "share_of_peak"),
    "queued": Scenario("A stream alone, and beside a deep queue", beside_a_queue, "gap_p90_ratio"),
    "latency": Scenario("200 tiny requests, one by one", _one_by_one, "first_token_p50_ms"),
}


def neighbour_scenario(noisy_key: str | None, limited_key: str | None) -> Scenario:
    run = partial(noisy_neighbour, keys={"noisy": noisy_key, "limited": limited_key})
    return Scenario("A stream beside each abuse of another tenant", run, "gap_p99_ratio")


DEFAULT_SCENARIOS = (
    *("decode-1", "decode-1-long", "decode-8", "decode-32"),
    *("prefill-1000", "prefill-4000", "cached-4", "disturbed"),
)
