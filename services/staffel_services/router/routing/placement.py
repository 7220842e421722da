"""KV-aware placement: chooses the worker where a request is quickest, and balances load."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import TypeVar

from opentelemetry import trace

from staffel_engine.kv.block_hash import BLOCK_TOKENS
from staffel_engine.kv.tiers import Tier
from staffel_services.router.routing.fleet import Worker
from staffel_services.router.routing.prefix_lookup import PrefixMatch

# A session stays on its worker unless that costs this much more than the cheapest. The margin is
# wide, since the session's later turns gain from staying too.
SESSION_MARGIN_SECONDS = 1.0
TIE_MARGIN_SECONDS = 0.005
BALANCE_MARGIN_SECONDS = 0.1  # what a request without a session may pay to even out the load

# A worker with this many times the mean share of recent requests sheds load. The second limit is
# lower, so that a session that has just been placed is not moved again.
_OVERLOADED_SHARE = 1.3
_OVERLOADED_SHARE_FOR_NEW_SESSIONS = 1.1
_RECENT_REQUESTS = 64  # for each worker

_UNMEASURED_BYTES_PER_SECOND = {Tier.MEMORY: 2e9, Tier.DISK: 5e8, Tier.PEER: 1e9}
_UNMEASURED_TOKENS_PER_SECOND = 500.0
_TYPICAL_OUTPUT_TOKENS = 64  # assumed, to cost the requests that a worker already runs

WorkerT = TypeVar("WorkerT", bound=Worker)


@dataclass
class SessionAffinity:
    """The worker that a session last used in one pool, and the session's part of its load."""

    session: bytes
    incarnation: str = ""
    share: float = 0.0
    placements: int = 0  # the worker's count when `share` was updated


@dataclass(frozen=True)
class Overlap:
    """The prefix of a prompt that a worker would not have to compute."""

    pool_tokens: int
    tokens: int
    fetch_seconds: float


def overlap_of(worker: Worker, match: PrefixMatch) -> Overlap:
    """Measure a worker's overlap. It ends at the first tier that is slower than recomputing."""
    pool_blocks, blocks, fetch_seconds = 0, 0, 0.0
    for tier, block_count in match.reachable_runs(worker.card):
        if tier is Tier.POOL:
            pool_blocks += block_count
        elif (seconds := _block_seconds(worker, tier)) < BLOCK_TOKENS / tokens_per_second(worker):
            fetch_seconds += block_count * seconds
        else:
            break
        blocks += block_count
    blocks = match.resumable_blocks(worker.card, blocks)
    return Overlap(pool_blocks * BLOCK_TOKENS, blocks * BLOCK_TOKENS, fetch_seconds)


def choose(
    workers: Sequence[WorkerT],
    prompt_tokens: int,
    match: PrefixMatch,
    affinity: SessionAffinity | None,
    receiver: Worker | None = None,
) -> WorkerT:
    """Choose a worker. For prefill, `receiver` is the decode worker that gets the blocks."""
    overlap = {worker: overlap_of(worker, match) for worker in workers}
    usable = [w for w in workers if _has_room(w, prompt_tokens - overlap[w].pool_tokens)] or workers
    longest_match = max(overlap[worker].tokens for worker in usable)
    costs = {worker: _cost_seconds(worker, overlap[worker], longest_match) for worker in usable}
    if receiver:
        blocks = (prompt_tokens - overlap_of(receiver, match).tokens) // BLOCK_TOKENS
        for worker in usable:
            tier = Tier.MEMORY if worker.card.node == receiver.card.node else Tier.PEER
            costs[worker] += blocks * _block_seconds(receiver, tier)
    least = min(costs.values())

    def best_of(candidates: Sequence[WorkerT]) -> WorkerT:
        bound = min(costs[worker] for worker in candidates) + TIE_MARGIN_SECONDS
        tied = [worker for worker in candidates if costs[worker] <= bound]
        return min(tied, key=lambda worker: (worker.recent_share, secrets.randbits(16)))

    bound = least + (SESSION_MARGIN_SECONDS if affinity else BALANCE_MARGIN_SECONDS)
    preferred = _preferred_worker(usable, affinity) if affinity else None
    chosen = preferred if preferred and costs[preferred] <= bound else best_of(usable)
    # Balancing may cost a fetch, but never a cache hit.
    less_loaded = [
        worker
        for worker in usable
        if costs[worker] <= bound
        and overlap[worker].tokens >= overlap[chosen].tokens
        and _should_rebalance(worker, chosen, workers, affinity)
    ]
    reason = "balance" if less_loaded else "session" if chosen is preferred else "cost"
    chosen = best_of(less_loaded) if less_loaded else chosen
    if (span := trace.get_current_span()).is_recording():
        decision: dict[str, str | float] = {
            "worker": chosen.address,
            "reason": reason,
            "candidates": len(workers),
            "held_tokens": overlap[chosen].tokens,
            "cost_seconds": costs[chosen],
            "least_cost_seconds": least,
        }
        pool = "prefill" if receiver else "decode"
        span.set_attributes({f"staffel.{pool}.{name}": value for name, value in decision.items()})
    _record_placement(chosen, workers, affinity)
    return chosen


def local_token_limit(decoder: Worker) -> int:
    """The longest uncached tail that the worker can compute within its inter-token target."""
    # A hand-off leaves decode up to a block to compute anyway.
    return max(2 * BLOCK_TOKENS, decoder.load.spare_step_tokens)


def tokens_per_second(worker: Worker) -> float:
    return worker.load.prompt_tokens_per_second or _UNMEASURED_TOKENS_PER_SECOND


def _preferred_worker(workers: Sequence[WorkerT], affinity: SessionAffinity) -> WorkerT:
    """Return where the session last ran, or else its rendezvous hash, which all routers share."""
    return max(
        workers,
        key=lambda worker: (
            worker.card.incarnation == affinity.incarnation,
            blake2b(worker.address.encode() + b"\0" + affinity.session).digest(),
        ),
    )


def _has_room(worker: Worker, new_tokens: int) -> bool:
    load = worker.load
    if 0 < worker.card.max_sequences <= max(worker.interactive_requests, worker.in_flight_requests):
        return False
    free_tokens = (load.total_blocks - load.pinned_blocks) * BLOCK_TOKENS
    return not load.total_blocks or new_tokens <= free_tokens


def _block_seconds(worker: Worker, tier: Tier) -> float:
    assumed = worker.card.block_bytes / _UNMEASURED_BYTES_PER_SECOND[tier]
    return worker.load.fetch_block_seconds.get(tier, assumed)


def _cost_seconds(worker: Worker, overlap: Overlap, longest_match: int) -> float:
    """Estimate the request's cost on a worker, relative to the longest match on any worker.

    Tokens that every worker must compute are left out. They would add the noise of the measured
    rates, and a worker that once measured slow would get no work to be measured with again.
    """
    tokens = (
        max(worker.load.queued_tokens, worker.in_flight_tokens)
        + max(worker.interactive_requests, worker.in_flight_requests) * _TYPICAL_OUTPUT_TOKENS
        + (longest_match - overlap.tokens)
    )
    return tokens / tokens_per_second(worker) + overlap.fetch_seconds


def _should_rebalance(
    other: Worker, worker: Worker, pool: Sequence[Worker], affinity: SessionAffinity | None
) -> bool:
    """Whether `worker` is overloaded, and moving this request's session to `other` would help."""
    limit = (
        _OVERLOADED_SHARE_FOR_NEW_SESSIONS
        if affinity and not affinity.incarnation
        else _OVERLOADED_SHARE
    )
    mean = sum(each.recent_share for each in pool) / len(pool)
    rest = worker.recent_share - (_own_share(affinity, worker, pool) if affinity else 0)
    return worker.recent_share > limit * mean + 1 and other.recent_share + 1 < min(rest, mean + 1)


def _own_share(affinity: SessionAffinity, worker: Worker, pool: Sequence[Worker]) -> float:
    if affinity.incarnation != worker.card.incarnation:
        return 0.0
    # A worker's count starts over when the router reconnects to it.
    return affinity.share * _decay(pool) ** max(0, worker.placements - affinity.placements)


def _record_placement(
    chosen: Worker, pool: Sequence[Worker], affinity: SessionAffinity | None
) -> None:
    for worker in pool:
        worker.recent_share = worker.recent_share * _decay(pool) + (worker is chosen)
        worker.placements += 1
    if affinity:
        affinity.share = _own_share(affinity, chosen, pool) + 1
        affinity.incarnation, affinity.placements = chosen.card.incarnation, chosen.placements


def _decay(pool: Sequence[Worker]) -> float:
    return 1 - 1 / (_RECENT_REQUESTS * len(pool))
