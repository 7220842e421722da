from array import array

import pytest

from staffel_engine.contracts.messages import (
    BlocksSaved,
    FinishReason,
    PrefillAbandoned,
    PrefillWanted,
    SaveFailed,
)
from staffel_engine.kv.block_hash import hash_blocks
from staffel_engine.kv.tiers import Tier
from tests.engine.rig import Rig, chunk_of, expected, prompt_of


def run(rig, request_id, prompt, max_tokens=4, **options):
    rig.generate(request_id, prompt, max_tokens, **options)
    rig.settle()
    assert rig.outputs[request_id] == expected(prompt, max_tokens)
    assert rig.is_idle()
    return rig.cached_tokens(request_id)


def relay(prefill, decode):
    """Do the router's job until both workers rest."""
    while prefill.turn() | decode.turn() or prefill.events or decode.events:
        while decode.events:
            wanted = decode.events.pop(0)
            prompt = decode.prompts[wanted.request_id]
            prefill.prefill_only(wanted.request_id, prompt, wanted.held_block_count)
        while prefill.events:
            ready = prefill.events.pop(0)
            decode.scheduler.announce(ready, "node")


def disaggregate(prefill, decode, prompts):
    decode.prompts = prompts
    for request_id, prompt in prompts.items():
        decode.generate(request_id, prompt, 4, local_token_limit=16)
    relay(prefill, decode)
    for request_id, prompt in prompts.items():
        assert decode.outputs[request_id] == expected(prompt, 4)
    assert prefill.is_idle()
    assert decode.is_idle()
    return [decode.cached_tokens(request_id) for request_id in prompts]


@pytest.mark.parametrize(("length", "cached"), [(1, 0), (15, 0), (16, 0), (17, 16), (160, 144)])
def test_a_repeated_prompt_is_cached_up_to_the_last_boundary_before_its_end(length, cached):
    rig = Rig()
    assert run(rig, 1, prompt_of(length)) == 0
    assert run(rig, 2, prompt_of(length)) == cached


def test_a_damaged_page_changes_the_fake_runners_output():
    rig = Rig()
    run(rig, 1, prompt_of(40))
    rig.runner.slots[0, 3] += 1
    with pytest.raises(AssertionError):
        run(rig, 2, prompt_of(40))


def test_generated_blocks_are_cached_for_the_next_turn():
    rig = Rig()
    run(rig, 1, prompt_of(20), 40)
    assert run(rig, 2, prompt_of(20) + rig.outputs[1] + [1, 2, 3]) == 48


def test_another_root_shares_nothing():
    rig = Rig()
    run(rig, 1, prompt_of(100))
    assert run(rig, 2, prompt_of(100), root=b"other") == 0


def test_eviction_takes_the_end_of_the_least_recently_used_prompt():
    rig = Rig(pages=12)
    for request_id, family in enumerate([0, 1, 0]):
        run(rig, request_id, prompt_of(65, family))
    run(rig, 3, prompt_of(81, 2))  # six pages: the four empty ones, and two of family 1
    rig.store.clear()
    assert run(rig, 4, prompt_of(65, 0)) == 64
    assert run(rig, 5, prompt_of(65, 1)) == 32


def test_a_stop_token_ends_the_sequence():
    rig, tokens = Rig(), expected(prompt_of(10), 8)
    rig.generate(1, prompt_of(10), 8, stop_token_ids=frozenset([tokens[2]]))
    rig.settle()
    assert (rig.outputs[1], rig.last[1].finish_reason) == (tokens[:3], FinishReason.STOP_TOKEN)


def test_one_cold_prefix_is_computed_once():
    rig = Rig()
    for request_id in range(4):
        rig.generate(request_id, prompt_of(161), 2)
    rig.settle()
    assert rig.totals.computed_tokens == 160 + 4
    assert sum(rig.cached_tokens(i) for i in range(4)) == 3 * 160


def test_decodes_get_a_token_in_every_step_and_prompts_fill_the_measured_slack():
    rig = Rig(step_tokens=256)
    rig.cost_model.record(chunk_of(100), seconds=0.2)
    rig.generate(1, prompt_of(5), 100)
    rig.turn()
    rig.generate(2, prompt_of(600, 1), 1)
    sizes = []
    while 2 not in rig.last:
        before = len(rig.outputs[1]), rig.totals.computed_tokens
        rig.turn()
        assert len(rig.outputs[1]) == before[0] + 1
        sizes.append(rig.totals.computed_tokens - before[1])
    assert max(sizes) == 48  # 0.1 s at about 500 tokens a second
    assert sizes[-2] == 32  # attention makes later tokens dearer


def test_a_short_prompt_overtakes_a_long_one_but_not_for_ever():
    rig = Rig(pages=200)
    rig.prefill_only(0, prompt_of(640))
    for request_id in range(1, 40):
        rig.prefill_only(request_id, prompt_of(64, request_id))
        rig.turn()
    finished = [e.request_id for e in rig.events if e.block_count == (4 if e.request_id else 40)]
    assert 5 < finished.index(0) < 15


def test_preempted_decodes_resume_unchanged_and_claim_no_hits_on_themselves():
    rig = Rig(pages=8)
    for request_id in range(3):
        rig.generate(request_id, prompt_of(20, request_id), 80)
    rig.settle()
    assert rig.totals.preemptions > 0
    for request_id in range(3):
        assert rig.outputs[request_id] == expected(prompt_of(20, request_id), 80)
        assert rig.cached_tokens(request_id) == 0


def test_a_resumed_decode_that_is_wholly_cached_is_planned_at_once():
    rig = Rig()
    run(rig, 1, prompt_of(20), 40)
    rig.generate(2, prompt_of(20), 40, resumed=tuple(rig.outputs[1][:13]))
    assert len(rig.plan()) == 1


def test_a_resumed_decode_never_asks_for_prefill_of_tokens_that_it_made_here():
    rig = Rig(pages=8)
    run(rig, 1, prompt_of(20), 14)
    rig.generate(2, prompt_of(10, 1), 110)
    rig.turn()
    rig.generate(3, prompt_of(20), 90, resumed=tuple(rig.outputs[1][:13]), local_token_limit=16)
    while rig.turn():
        rig.store.clear()
    assert rig.totals.preemptions
    assert rig.outputs[3] == expected(prompt_of(20), 90)[13:]


def test_a_request_that_waits_for_prefill_is_preempted_before_a_decode():
    rig = Rig(pages=8)
    rig.generate(1, prompt_of(80, 1), 1, local_token_limit=16)
    rig.generate(2, prompt_of(10), 100)
    rig.settle()
    assert rig.outputs[2] == expected(prompt_of(10), 100)
    assert (rig.totals.preemptions, rig.totals.recomputed_tokens) == (1, 0)


def test_pages_of_a_request_cancelled_mid_copy_are_not_reused_until_the_copy_lands():
    other = Rig()
    run(other, 1, prompt_of(100))
    rig = Rig(pages=8, store=other.store)
    rig.generate(1, prompt_of(100), 4)
    rig.plan()
    rig.scheduler.cancel(1)
    rig.generate(2, prompt_of(100, 1), 4)
    rig.plan()
    assert (len(rig.fetches), rig.scheduler.pool.pinned) == (1, 7)
    rig.settle()
    assert rig.outputs == {2: expected(prompt_of(100, 1), 4)}


def test_a_fetch_names_the_blocks_that_are_still_missing_after_it():
    rig, prompt = Rig(pages=300), prompt_of(16 * 260)
    rig.generate(7, prompt, 1)
    rig.plan()
    [fetch], hashes = rig.fetches, tuple(hash_blocks(b"root", array("i", prompt)))
    assert fetch.request_id == 7
    assert (fetch.block_hashes, fetch.later_hashes) == (hashes[:256], hashes[256:259])


def test_accepted_drafts_give_several_tokens_a_step():
    truth = prompt_of(10) + expected(prompt_of(10), 41)
    rig = Rig(drafter=lambda s, most: truth[len(s.tokens) :][: min(most, 3)])
    rig.generate(1, prompt_of(10), 41)
    assert sum(rig.turn() for _ in range(20)) == 1 + 10
    assert rig.outputs[1] == truth[10:]


def test_drafts_leave_room_for_prompts():
    rig = Rig(step_tokens=32, max_sequences=32, drafter=lambda s, most: [0] * most)
    rig.generate(1, prompt_of(10), 500)
    rig.turn()
    rig.generate(2, prompt_of(40, 1), 1)
    for _ in range(5):
        rig.turn()
    assert rig.outputs[2] == expected(prompt_of(40, 1), 1)


def test_a_hand_off_leaves_decode_only_the_tail_and_is_no_cache_hit():
    prefill = Rig()
    decode = Rig(store=prefill.store)
    assert disaggregate(prefill, decode, {1: prompt_of(320)}) == [0]
    assert (prefill.totals.computed_tokens, prefill.totals.generated_tokens) == (320, 0)
    assert (decode.totals.computed_tokens, decode.totals.fetched_tokens) == (16, 304)


def test_what_prefill_had_cached_counts_as_cached_and_is_saved_again():
    prefill = Rig()
    disaggregate(prefill, Rig(store=prefill.store), {1: prompt_of(100)})
    prefill.store.clear()
    assert disaggregate(prefill, Rig(store=prefill.store), {2: prompt_of(300)}) == [96]


def test_hand_offs_of_one_cold_prefix_count_each_block_as_new_once():
    prefill = Rig()
    cached = disaggregate(
        prefill, Rig(store=prefill.store), dict.fromkeys(range(3), prompt_of(161))
    )
    assert (sum(cached), prefill.totals.computed_tokens) == (2 * 160, 160)


def test_decode_waits_for_prefill_until_it_fails():
    rig = Rig()
    rig.generate(1, prompt_of(100), 4, local_token_limit=16)
    rig.settle()
    assert (rig.events, rig.totals.computed_tokens) == ([PrefillWanted(1, 0)], 0)
    rig.scheduler.fail_handoff(1)
    rig.settle()
    assert (rig.outputs[1], rig.totals.recomputed_tokens) == (expected(prompt_of(100), 4), 96)


def test_an_announced_block_that_is_missing_is_recomputed():
    rig = Rig()
    rig.generate(1, prompt_of(100), 4, local_token_limit=16)
    rig.settle()
    rig.scheduler.announce(BlocksSaved(1, 3, (Tier.NONE,) * 3, 0), "node")
    rig.settle()
    assert rig.events[-1] == PrefillAbandoned(1)
    assert rig.outputs[1] == expected(prompt_of(100), 4)


def test_prefill_saves_chunk_by_chunk_and_stops_when_it_cannot():
    rig = Rig(step_tokens=32)
    rig.prefill_only(1, prompt_of(160), held_block_count=1)
    while not rig.events:
        rig.turn()
    rig.plan()
    rig.finish_step()
    rig.finish_save(works=False)
    assert rig.events == [BlocksSaved(1, 2, (Tier.NONE,), 0), SaveFailed(1)]
    assert rig.is_idle()


@pytest.mark.parametrize(("tenant", "is_saved"), [("busy", False), ("other", True)])
def test_saves_give_way_to_a_backlog_but_a_hand_off_does_not(tenant, is_saved):
    def compute():
        for _ in range(20):
            rig.plan()
            while rig.steps or rig.fetches:
                rig.finish_step() if rig.steps else rig.finish_fetch()

    rig = Rig(pages=600, step_tokens=4096)
    rig.generate(1, prompt_of(520 * 16), 1, tenant="busy")
    compute()
    rig.generate(2, prompt_of(100, 1), 1, tenant=tenant)
    rig.prefill_only(3, prompt_of(100, 2), tenant=tenant)
    compute()
    assert {save.request_id for save in rig.saves} == ({1, 2, 3} if is_saved else {1, 3})
    assert rig.scheduler.request_count == 2 + is_saved
    rig.settle()
    assert rig.is_idle()
