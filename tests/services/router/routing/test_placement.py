"""Placement, the choice between fetching and computing, and the explanation of a miss."""

from collections import Counter
from math import inf
from types import SimpleNamespace

import numpy as np
import pytest

from staffel.internal.v1.cache_index_pb2 import Location, LookupResponse
from staffel.internal.v1.decode_pb2 import CacheHits
from staffel.internal.v1.worker_pb2 import Card, Load
from staffel_engine.kv.tiers import Tier
from staffel_services.router.routing.cache_report import explain
from staffel_services.router.routing.fleet import DecodeWorker, Model, Worker
from staffel_services.router.routing.placement import SessionAffinity, choose, overlap_of
from staffel_services.router.routing.prefix_lookup import PrefixMatch
from staffel_services.router.routing.prompt import Prompt
from staffel_services.router.routing.routes import plan_route
from staffel_services.router.routing.sessions import Sessions
from staffel_services.worker.store.fetch_meter import FetchMeter


def make_workers(count):
    """Each on its own node. They compute a block in 32 ms."""
    return [
        Worker(
            SimpleNamespace(endpoint=SimpleNamespace(address=f"host:{number}")),
            Card(incarnation=str(number), node=str(number), block_bytes=400_000),
            load=Load(prompt_tokens_per_second=500, total_blocks=1000),
        )
        for number in range(count)
    ]


def held_in(*runs):
    """Each run is a block count, and then pairs of worker and tier."""
    found = LookupResponse()
    for block_count, *locations in runs:
        first = len(found.locations)
        found.runs.add(block_count=block_count, locations=range(first, first + len(locations)))
        found.locations.extend(
            Location(incarnation=w.card.incarnation, node=w.card.node, tier=tier)
            for w, tier in locations
        )
    return PrefixMatch({(b"", ""): found})


def preferred_by(session, count=3, without=None):
    workers = [w for w in make_workers(count) if w.card.incarnation != without]
    return choose(workers, 10, PrefixMatch(), SessionAffinity(session)).card.incarnation


@pytest.mark.parametrize(
    ("depth", "near_blocks", "far_blocks"), [(1, 8, 12), (2, 6, 12), (3, 2, 2)]
)
def test_a_prefix_counts_up_to_the_last_snapshot_that_a_worker_can_load(
    depth, near_blocks, far_blocks
):
    near, far = make_workers(2)
    near.card.snapshot_block_count = far.card.snapshot_block_count = depth
    stored, pooled = (near, Tier.MEMORY), (far, Tier.POOL)
    snapshots = held_in((2, stored), (2,), (2, stored), (1,), (1, stored), (2,), (2, pooled), (3,))
    match = PrefixMatch(held_in((15, stored)).by_hash_space, snapshots.by_hash_space)
    assert [overlap_of(each, match).tokens // 16 for each in (near, far)] == [
        near_blocks,
        far_blocks,
    ]
    assert match.anywhere(near.card) == 16 * far_blocks


def test_a_prefix_that_is_too_new_for_the_store_is_expected_to_have_its_snapshot():
    maker, other = make_workers(2)
    maker.card.snapshot_block_count = other.card.snapshot_block_count = 1
    match = held_in((10, (maker, Tier.POOL), (maker, Tier.MEMORY)), (5, (maker, Tier.POOL)))
    match.snapshots.update(held_in((15,)).by_hash_space)
    assert [overlap_of(each, match).tokens for each in (maker, other)] == [240, 0]


def test_requests_that_only_wait_for_their_saves_take_no_room():
    holder, other = workers = make_workers(2)
    holder.card.max_sequences = holder.load.running_requests = 4
    match = held_in((500, (holder, Tier.POOL)))
    assert choose(workers, 8001, match, None) is other
    holder.load.saving_requests = 3
    assert choose(workers, 8001, match, None) is holder


def test_losing_a_worker_moves_only_its_sessions():
    workers = {session: preferred_by(session) for session in (b"%d" % n for n in range(100))}
    for session, preferred in workers.items():
        assert (preferred_by(session, without="0") == preferred) == (preferred != "0")
    assert set(workers.values()) == {"0", "1", "2"}


@pytest.mark.parametrize(
    ("load", "blocks_elsewhere", "stays"),
    [
        ({"queued_tokens": 400}, 0, True),
        ({"queued_tokens": 600}, 0, False),
        ({"running_requests": 7}, 0, True),
        ({"running_requests": 8}, 0, False),
        ({"pinned_blocks": 990}, 0, False),
        ({}, 25, True),
        ({}, 100, False),
    ],
)
def test_a_session_stays_unless_its_worker_is_full_or_a_second_slower(
    load, blocks_elsewhere, stays
):
    workers, affinity = make_workers(2), SessionAffinity(b"session")
    preferred = choose(workers, 2000, PrefixMatch(), affinity)
    preferred.load.MergeFrom(Load(**load))
    held = held_in((blocks_elsewhere, *[(w, Tier.POOL) for w in workers if w is not preferred]))
    assert (choose(workers, 2000, held, affinity) is preferred) == stays


def test_a_worker_reaches_through_the_tiers_but_not_into_anothers_pool():
    near, far = make_workers(2)
    near.load.fetch_block_seconds.update({Tier.MEMORY: 0.001, Tier.DISK: 0.01, Tier.PEER: 0.02})
    held = held_in(
        (1, (near, Tier.POOL), (near, Tier.DISK)),
        (2, (near, Tier.MEMORY), (near, Tier.DISK)),
        (3, (near, Tier.DISK), (far, Tier.MEMORY)),
        (4, (far, Tier.DISK)),
        (5, (far, Tier.POOL)),
        (6, (near, Tier.MEMORY)),
    )
    reach = overlap_of(near, held)
    assert (reach.pool_tokens, reach.tokens, held.anywhere(near.card)) == (16, 160, 336)
    assert reach.fetch_seconds == pytest.approx(0.002 + 0.03 + 0.08)
    near.load.fetch_block_seconds[Tier.PEER] = 0.033
    assert overlap_of(near, held).tokens == 96


@pytest.mark.parametrize(("disk_seconds", "winner"), [(0.001, 0), (0.01, 1)])
def test_tiers_are_weighed_by_what_they_measured(disk_seconds, winner):
    workers = make_workers(2)
    workers[0].load.fetch_block_seconds[Tier.DISK] = disk_seconds
    workers[1].load.fetch_block_seconds[Tier.PEER] = 0.004
    held = held_in((100, (workers[0], Tier.DISK)))
    assert choose(workers, 2000, held, None) is workers[winner]


def test_prefill_is_placed_near_the_worker_that_will_fetch_its_blocks():
    for receiver in make_workers(3):
        assert (
            choose(make_workers(3), 9000, PrefixMatch(), None, receiver).card.node
            == receiver.card.node
        )


@pytest.mark.parametrize(("device_type", "is_used"), [("cpu", False), ("cuda", True)])
async def test_queued_work_uses_a_prefill_worker_on_its_node_only_on_a_gpu(device_type, is_used):
    card = Card(node="a", context_tokens=100, device_type=device_type)
    decoder = DecodeWorker(None, card, link=SimpleNamespace(is_usable=True), text=None)
    model, prompt = Model("m", [decoder], [Worker(None, card)]), Prompt(is_background=True)
    assert bool((await plan_route(model, prompt, 1, None, None)).prefillers) == is_used


def test_busy_sessions_on_one_worker_spread_out_and_then_stay():
    sessions = [s for s in (b"%d" % n for n in range(100)) if preferred_by(s, 4) == "0"][:4]
    workers, affinities = make_workers(4), [SessionAffinity(session, "0") for session in sessions]
    turns = [
        [choose(workers, 10, PrefixMatch(), affinity) for affinity in affinities]
        for _ in range(100)
    ]
    assert set(turns[10]) == set(workers)
    assert all(turn == turns[10] for turn in turns[10:])


def test_a_session_outlives_a_reconnection_to_its_worker():
    workers, affinity = make_workers(2), SessionAffinity(b"old", "1", share=3, placements=10**6)
    assert (choose(workers, 10, PrefixMatch(), affinity), affinity.share) == (workers[1], 4)


def test_a_lone_session_never_moves():
    workers, affinity = make_workers(4), SessionAffinity(b"lone")
    assert len({choose(workers, 10, PrefixMatch(), affinity) for _ in range(500)}) == 1


@pytest.mark.parametrize(("tiers", "most"), [([Tier.POOL], 200), ([Tier.POOL, Tier.MEMORY], 130)])
def test_evening_out_the_load_may_cost_a_fetch_but_no_hit(tiers, most):
    workers = make_workers(2)
    held = held_in((50, *[(workers[0], tier) for tier in tiers]))
    counts = Counter(choose(workers, 900, held, None) for _ in range(200))
    assert most - 5 <= counts[workers[0]] <= most + 5


def test_a_place_is_passed_over_for_a_while_once_it_has_fallen_behind_computing():
    clock = SimpleNamespace(now=0.0)
    meter, disk = FetchMeter(lambda: clock.now), (Tier.DISK, "")
    for seconds in [0.001] * 1000 + [0.4] + [0.001] * 100 + [0.03] * 24:
        meter.record(disk, seconds, compute_seconds=0.01)
        assert meter.is_worth_it(disk, 0.01)
    meter.record(disk, 0.04, compute_seconds=0.01)
    assert not meter.is_worth_it(disk, 0.01)
    assert meter.is_worth_it(disk, inf), "a hand-off is always worth it"
    assert meter.is_worth_it((Tier.PEER, "far"), 0.01)
    assert 0.01 < meter.block_seconds()[Tier.DISK] < 0.03
    clock.now = 100
    assert (meter.is_worth_it(disk, 0.01), meter.block_seconds()) == (True, {})


BEFORE = list(range(100))


@pytest.mark.parametrize(
    ("tokens", "cached", "stored", "expected"),
    [
        ([*BEFORE, 7, 7], 96, 0, {}),
        (BEFORE[:48], 32, 0, {}),
        ([*BEFORE, 7], 32, 0, {"evicted_tokens": 64}),
        ([*BEFORE, 7], 32, 80, {"skipped_tokens": 48, "evicted_tokens": 16}),
        ([*BEFORE[:37], 0, *BEFORE[38:]], 32, 0, {"diverged_at_token": 37}),
        ([*BEFORE[:37], 0], 16, 0, {"diverged_at_token": 37, "evicted_tokens": 16}),
        ([9, *BEFORE], 0, 0, {"diverged_at_token": 0}),
    ],
)
def test_a_miss_is_explained(tokens, cached, stored, expected):
    fingerprint = sessions().fingerprint
    cache_hits = CacheHits(cached_tokens={Tier.DISK: cached}, stored_tokens=stored)
    report = explain(
        cache_hits, 0, fingerprint(Prompt(token_ids=tokens)), fingerprint(Prompt(token_ids=BEFORE))
    )
    told = {k: v for k, v in report.fields().items() if v or k == "diverged_at_token"}
    assert told == {
        "previous_prompt_tokens": 100,
        **({"disk_tokens": cached} if cached else {}),
        **expected,
    }


def sessions(secret=1, **options):
    made = Sessions(**options)
    made._secret = np.uint64(secret)
    return made


def test_a_prompt_is_not_compared_with_one_of_another_salt():
    ours, theirs = (
        sessions().fingerprint(Prompt(token_ids=BEFORE, cache_scope=s)) for s in (b"a", b"b")
    )
    assert explain(CacheHits(), 0, ours, theirs).previous_prompt_tokens is None


def test_fingerprints_show_neither_equal_tokens_nor_equal_prompts_across_routers():
    prompt = Prompt(token_ids=[5] * 1000)
    ours, theirs = sessions(1).fingerprint(prompt), sessions(1 << 50).fingerprint(prompt)
    assert len(set(ours.values)) > 950
    assert (ours.values == theirs.values).sum() < 5


def test_the_least_recent_sessions_are_forgotten():
    table = sessions(budget_bytes=10_000)
    for key in (b"a", b"b", b"c", b"a", b"d"):
        table.remember(table.open(key), table.fingerprint(Prompt(token_ids=range(1000))))
    assert len(table) == 3
    assert table.open(b"a").last_prompt
    assert not table.open(b"b").last_prompt


@pytest.mark.parametrize(("slots", "stays"), [(0, True), (3, True), (2, False)])
def test_a_session_leaves_a_worker_whose_batch_is_full(slots, stays):
    workers, affinity = make_workers(2), SessionAffinity(b"session", "0")
    workers[0].card.max_sequences, workers[0].in_flight_requests = slots, 2
    assert (choose(workers, 10, PrefixMatch(), affinity) is workers[0]) == stays
