"""Prefix caching for sliding windows and recurrent state: where snapshots are taken and found."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from staffel_engine.contracts.messages import PrefillAbandoned
from staffel_engine.kv.snapshots import BOUNDED_GROUP, BoundedGroup, last_snapshot, snapshot_blocks
from staffel_engine.kv.tiers import Tier
from tests.engine.rig import Rig, expected, prompt_of

STATE, WINDOW = BoundedGroup(1, True, 16), BoundedGroup(3, False, 16)


@pytest.fixture(params=[STATE, WINDOW], ids=["state", "window"])
def group(request):
    return request.param


def rig_of(group, **options):
    return Rig(**{"pages": 200, "snapshot_pages": 60, "bounded": group, **options})


def cached(rig, prompt, max_tokens=2, **options):
    """Run a request to its end, check its answer, and return its cached tokens."""
    rig.generate(request_id := len(rig.positions), prompt, max_tokens, **options)
    rig.settle()
    assert rig.outputs[request_id] == expected(prompt, max_tokens)
    assert rig.is_idle()
    return rig.cached_tokens(request_id)


def branch(shared, family, length=100):
    return prompt_of(shared) + prompt_of(length, family)


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(st.integers(0, 11)), st.integers(1, 4), st.integers(0, 12), st.integers(0, 12))
def test_the_last_snapshot_is_the_longest_whole_one(blocks, depth, least, most):
    whole = [n for n in range(least + 1, most + 1) if blocks >= set(snapshot_blocks(n, depth))]
    assert last_snapshot(blocks.__contains__, depth, least, most) == max(whole, default=0)


@pytest.mark.parametrize("elsewhere", [False, True], ids=["pool", "store"])
def test_the_next_turn_resumes_after_the_answer(group, elsewhere):
    rig, prompt = rig_of(group), prompt_of(100)
    cached(rig, prompt, 70)
    rig = rig_of(group, store=rig.store) if elsewhere else rig
    assert cached(rig, prompt + expected(prompt, 70) + prompt_of(30, 1)) == 160
    assert rig.totals.replayed_tokens == 0


@pytest.mark.parametrize("length", range(96, 113))
def test_a_turn_that_drops_the_end_of_the_last_prompt_loses_no_block(group, length):
    """Templates drop an opened <think> and the reasoning after it, wherever the boundary falls."""
    rig = rig_of(group)
    cached(rig, prompt_of(length), 70)
    assert cached(rig, branch(length - 4, 1)) >= (length - 6) // 16 * 16


def test_a_branch_falls_back_on_a_regular_snapshot_and_then_has_its_own(group):
    rig = rig_of(group)
    assert [cached(rig, branch(400, family)) for family in (1, 2, 3)] == [0, 256, 400]
    assert rig.totals.replayed_tokens == 400 - 256


def test_replayed_blocks_are_shared_and_not_written(group):
    rig = rig_of(group)
    cached(rig, branch(200, 1))
    rig.generate(1, branch(200, 2), 1)
    while not (step := rig.plan()):
        rig.finish_all()
    assert (step.input.starts[0], step.input.write_starts[0]) == (0, 192)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("head_start", [0, 2])
def test_prompts_that_arrive_together_compute_their_shared_prefix_once(group, overlap, head_start):
    rig = rig_of(group, overlap_scheduling=overlap)
    rig.generate(0, branch(400, 1), 2)
    for _ in range(head_start):
        rig.turn()
    for request_id in (1, 2, 3):
        rig.generate(request_id, branch(400, request_id + 1), 2)
    rig.settle()
    assert sorted(map(rig.cached_tokens, range(4))) == [0, 400, 400, 400]
    assert rig.totals.computed_tokens == 400 + 4 * 100


def test_prompts_that_replay_together_do_it_once(group):
    rig = rig_of(group)
    cached(rig, branch(240, 1))
    for request_id in (1, 2, 3):
        rig.generate(request_id, branch(240, request_id + 1), 2)
    rig.settle()
    assert rig.totals.replayed_tokens == 240


def test_memory_does_not_grow_with_the_context(group):
    rig, most = rig_of(group, max_sequences=1, snapshot_pages=0), 0
    rig.generate(0, prompt_of(2500), 600)
    while rig.plan() or rig.fetches:
        most = max(most, rig.snapshot_pool.pinned)
        rig.finish_all()
    assert rig.outputs[0] == expected(prompt_of(2500), 600)
    assert most <= group.sequence_pages + 64 // 16


def test_a_long_prompt_evicts_no_snapshot_for_pages_that_it_only_passes_through(group):
    rig = rig_of(group, max_sequences=1, snapshot_pages=13 * group.depth, store=None)
    cached(rig, prompt_of(105, 1))
    cached(rig, prompt_of(2505))
    rig.store.clear()
    assert cached(rig, prompt_of(105, 1)) == 96


def test_a_sessions_old_snapshots_are_evicted_before_anybody_elses(group):
    rig = rig_of(group, max_sequences=1, snapshot_pages=6 * group.depth)
    cached(rig, prompt_of(105, 1))
    for turn in range(1, 6):
        cached(rig, prompt_of(9 + 48 * turn), session=b"agent")
        cached(rig, prompt_of(9 + 48 * turn, 2), session=b"other")
    rig.store.clear()
    assert cached(rig, prompt_of(105, 1)) == 96
    assert cached(rig, prompt_of(288), session=b"agent") == 240


def tool_loop(rig, prompt, turns, session):
    """Each turn continues the last one's answer."""
    for turn in range(turns):
        cached(rig, prompt, 30, session=session)
        prompt = prompt + expected(prompt, 30) + prompt_of(30, turn + 5)


def test_a_user_who_speaks_after_a_long_tool_loop_resumes_where_it_began(group):
    rig = rig_of(group, max_sequences=1, snapshot_pages=5 * group.depth)
    prompt = prompt_of(200)
    for loop in range(2):
        tool_loop(rig, prompt, 12, b"agent")
        rig.store.clear()
        start, prompt = len(prompt), prompt[:-3] + prompt_of(150, 30 + loop)
        assert cached(rig, prompt, 30, session=b"agent") == (start - 6) // 16 * 16


def test_a_session_keeps_the_snapshot_of_the_shared_prefix_that_it_started_from(group):
    rig = rig_of(group, max_sequences=1, snapshot_pages=5 * group.depth)
    cached(rig, branch(400, 1, 20))
    tool_loop(rig, branch(400, 2, 20), 12, b"agent")
    rig.store.clear()
    assert cached(rig, branch(400, 3)) == 400


def test_answers_that_end_together_are_all_saved_while_slots_are_free(group):
    rig = rig_of(group, max_sequences=16, step_tokens=512, snapshot_pages=0)
    for request_id in range(4):
        rig.generate(request_id, prompt_of(40, request_id), 60)
    rig.settle()
    other = rig_of(group, store=rig.store)
    for prompt in (prompt_of(40, request_id) for request_id in range(4)):
        assert cached(other, prompt + expected(prompt, 60) + [1]) == 96


def test_a_hand_off_saves_its_whole_snapshot_though_most_of_it_is_old(group):
    prefill, decode = rig_of(group), rig_of(group)
    prefill.prefill_only(9, prompt_of(640))
    prefill.settle()
    prefill.events.clear()
    prefill.store = decode.store
    decode.generate(0, prompt_of(660), 5, local_token_limit=16)
    decode.hand_off(prefill, 0, prompt_of(660))
    assert decode.outputs[0] == expected(prompt_of(660), 5)
    assert decode.totals.computed_tokens == 4


def test_a_hand_off_moves_one_snapshot(group):
    decode, prompt = rig_of(group), prompt_of(600)
    decode.generate(0, prompt, 5, local_token_limit=16)
    decode.hand_off(rig_of(group, store=decode.store), 0, prompt)
    assert decode.outputs[0] == expected(prompt, 5)
    assert (decode.totals.computed_tokens, decode.cached_tokens(0)) == (8, 0)
    assert len(decode.snapshot_pool._page_of) == group.depth


def test_a_hand_off_counts_replayed_tokens_as_computed(group):
    decode = rig_of(group)
    cached(decode, branch(400, 1))
    decode.generate(1, branch(400, 2), 5, local_token_limit=16)
    decode.hand_off(rig_of(group, store=decode.store), 1, branch(400, 2))
    assert decode.cache_hits[1].cached_tokens == {Tier.POOL: 256}


def test_a_hand_off_whose_snapshot_is_lost_goes_on_from_an_earlier_one(group):
    decode, prompt = rig_of(group), prompt_of(600)
    prefill = rig_of(group, store=decode.store)
    decode.generate(0, prompt, 5, local_token_limit=16)
    decode.settle()
    prefill.prefill_only(0, prompt[:-1])
    prefill.settle()
    del decode.store[decode.scheduler._queues.find(0).bounded.hash_of(36)]
    for ready in prefill.events:
        decode.scheduler.announce(ready, "node")
    decode.settle()
    assert decode.outputs[0] == expected(prompt, 5)
    assert PrefillAbandoned(0) in decode.events
    assert (decode.totals.computed_tokens, decode.cached_tokens(0)) == (600 - 512, 0)


def test_serving_does_not_wait_for_a_store_that_saves_nothing(group):
    rig = rig_of(group, pages=400, max_sequences=2, snapshot_pages=2 * group.depth)
    for request_id in range(12):
        rig.generate(request_id, prompt_of(100, request_id), 40)
    while rig.plan() or rig.fetches:
        while rig.steps:
            rig.finish_step()
        while rig.fetches:
            rig.finish_fetch()
    assert all(len(rig.outputs[request_id]) == 40 for request_id in range(12))
    assert sum(len(s.pages) for s in rig.saves if s.group == BOUNDED_GROUP) <= 3 * group.depth + 1


def test_a_wrong_snapshot_would_show(group):
    rig = rig_of(group)
    cached(rig, prompt_of(100))
    rig.runner.bounded._pages += 1
    with pytest.raises(AssertionError):
        cached(rig, prompt_of(100))
