"""Computes a run's figures from its calls. In their JSON keys, "gap" is inter-token latency."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from staffel_cli.bench.targets import Call

Figures = dict[str, float]


@dataclass(frozen=True)
class Objective:
    """A request counts towards goodput if it meets both."""

    first_token_seconds: float
    gap_seconds: float  # inter-token latency, at the request's own 99th percentile


def percentile(values: Sequence[float], percent: float) -> float:
    """Return the nearest-rank percentile, which is always a value that was observed."""
    return sorted(values)[max(0, math.ceil(len(values) * percent / 100) - 1)]


def inter_token_latencies(call: Call) -> list[float]:
    """Return the times between streamed chunks.

    Tokens that arrive together add no latency of 0, which would flatter a server.
    """
    return [later - earlier for earlier, later in pairwise(call.arrivals)]


def first_token_seconds(call: Call) -> float:
    return call.arrivals[0] - call.sent


def steady_tokens_per_second(calls: Sequence[Call]) -> float | None:
    """Return the rate while all calls streamed, or None if that was under half the tokens."""
    start = max(call.arrivals[0] for call in calls)
    end = min(call.arrivals[-1] for call in calls)
    pieces = [piece for c in calls for piece in zip(c.arrivals, c.piece_tokens, strict=True)]
    tokens = sum(count for arrival, count in pieces if start < arrival <= end)
    return tokens / (end - start) if 2 * tokens >= sum(count for _, count in pieces) else None


def summarise(calls: Sequence[Call], objective: Objective) -> Figures:
    """Compute the figures that every scenario has, leaving out those that the calls cannot give."""
    served = [call for call in calls if call.arrivals and not call.error]
    figures: Figures = {"requests": len(calls), "failed": sum(bool(c.error) for c in calls)}
    if not served:
        return figures
    seconds = max(call.arrivals[-1] for call in served) - min(call.sent for call in calls)
    figures["output_tokens_per_second"] = sum(c.output_tokens for c in served) / seconds
    figures["goodput_per_second"] = sum(meets(call, objective) for call in served) / seconds
    figures |= spread("first_token", [first_token_seconds(call) for call in served])
    figures |= spread(
        "gap", [latency for call in served for latency in inter_token_latencies(call)]
    )
    if counted := [call for call in served if call.cached_tokens is not None]:
        cached = sum(call.cached_tokens or 0 for call in counted)
        figures["hit_rate"] = cached / max(1, sum(call.prompt_tokens for call in counted))
    return figures


def spread(name: str, seconds: Sequence[float]) -> Figures:
    ranks = {"p50": 50, "p90": 90, "p99": 99, "max": 100} if seconds else {}
    return {f"{name}_{rank}_ms": 1000 * percentile(seconds, p) for rank, p in ranks.items()}


def meets(call: Call, objective: Objective) -> bool:
    return (
        first_token_seconds(call) <= objective.first_token_seconds
        and percentile(inter_token_latencies(call) or [0], 99) <= objective.gap_seconds
    )
