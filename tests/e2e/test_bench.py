"""`staffel bench` against a mesh. Nothing here asserts a speed."""

import asyncio
import json
from contextlib import aclosing

import pytest

from staffel_cli.bench.abuses import ABUSES
from staffel_cli.bench.agents import agents
from staffel_cli.bench.neighbours import noisy_neighbour
from staffel_cli.bench.scenarios import disturbed
from staffel_cli.bench.targets import open_target
from tests.support.bench import SESSIONS_TEXT, TRACE_TEXT, bench
from tests.support.checkpoints import SMOLLM2
from tests.support.mesh import Mesh, new_key

pytestmark = pytest.mark.full


@pytest.mark.parametrize(("flag", "session_count"), [("--sessions", 4), ("--no-sessions", 0)])
def test_a_sessions_turns_wait_for_each_other(wide, tmp_path, flag, session_count):
    (tmp_path / "trace.jsonl").write_text(SESSIONS_TEXT)
    with wide.counting() as grown:
        result = bench(
            *(f"grpc://{wide.address}", wide.url, "--runs=1", "--no-limits", "--speed=1e9", flag),
            *(f"--trace={tmp_path}/trace.jsonl", f"--json={tmp_path}/out.json"),
        )
    assert result.stdout.count("29.1% (29.1%)") == 2, result.stderr
    assert grown["router", "sessions"] == session_count


def test_both_protocols_in_one_run(wide, tmp_path):
    (tmp_path / "trace.jsonl").write_text(TRACE_TEXT)
    result = bench(
        *(f"rpc=grpc://{wide.address}", f"web={wide.url}", "--scenario=decode-8,cached-1"),
        *("--runs=2", f"--trace={tmp_path}/trace.jsonl", "--shrink=8", "--speed=20"),
        *(f"--json={tmp_path}/out.json", f"--chart={tmp_path}/out.svg"),
    )
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    runs = {(r["scenario"], r["target"]): r["runs"] for r in report["results"]}
    for target in ("rpc", "web"):
        assert [run["hit_rate"] for run in runs["decode-8", target]] == [0, 0]
        assert [run["hit_rate"] for run in runs["cached-1", target]] == [2000 / 2032] * 2
        assert [run["hit_rate"] for run in runs["trace", target]] == [128 / (188 + 138)] * 2
        assert all("share_of_limit" in run for run in runs["decode-8", target])
        assert f">{target}<" in (tmp_path / "out.svg").read_text()
    assert len(report["limits"]) == 6
    assert "GFLOP/s" in result.stdout


def test_agents_send_the_same_growing_conversations_over_both_protocols(wide):
    async def run(url):
        async with aclosing(open_target(url, None)) as target:
            await target.connect(None)
            return await agents(target, agent_count=1, turn_count=2)

    rpc, web = (asyncio.run(run(url)) for url in (f"grpc://{wide.address}", wide.url))
    for outcome in (rpc, web):
        first, second = outcome.calls
        assert first.cached_tokens < 64  # nothing is left from another run
        assert first.prompt_tokens - 32 < second.cached_tokens < second.prompt_tokens - 200
        assert 0 < outcome.figures["output_tokens_per_turn"] <= 64
        assert outcome.figures["turns_per_minute"] > 0
    assert [c.prompt_tokens for c in rpc.calls] == [c.prompt_tokens for c in web.calls]


def test_the_disturbed_scenario_times_prompts_and_streams_apart_and_stops_them(wide):
    async def run():
        target = open_target(wide.url, None)
        await target.connect(None)
        outcome = await disturbed(target, arrivals=2, interval_seconds=0.3)
        await target.aclose()
        return outcome

    outcome = asyncio.run(run())
    assert [call.prompt_tokens for call in outcome.calls] == [1500, 1500]
    assert outcome.figures["gap_max_ms"] >= outcome.figures["gap_p50_ms"] > 0
    assert outcome.figures["output_tokens_per_second"] > 0
    wide.wait_until_idle()


def test_a_failed_scenario_gives_no_figure_and_fails_the_run(tight):
    result = bench(tight.url, "--scenario=prefill-4000", "--runs=1", "--no-limits")
    assert result.returncode == 1
    assert "maximum context length" in result.stderr.splitlines()[-1]


def test_the_quiet_tenant_is_served_beside_every_abuse(tmp_path):
    quiet = new_key(tmp_path, "quiet", is_admin=True)
    keys = {"noisy": new_key(tmp_path, "noisy")}
    keys["limited"] = new_key(tmp_path, "limited", tokens_per_minute=100)

    async def run(mesh):
        async with aclosing(open_target(f"grpc://{mesh.address}", quiet)) as target:
            await target.connect(None)
            return await noisy_neighbour(target, keys, seconds=1)

    with Mesh.fake(tmp_path, SMOLLM2, api_key=quiet, step_seconds=0.003) as mesh:
        outcome = asyncio.run(run(mesh))
        mesh.wait_until_idle()
    assert [call.error for call in outcome.calls if call.error] == []
    assert all(outcome.figures[f"{name}_gap_p99_ms"] >= 3 for name in ABUSES)
    assert outcome.figures["raw-prompt_router_growth_bytes"] > 0
    assert outcome.figures["messages_body_bytes"] // 10**6 == 24
    assert "UNAUTHENTICATED" in outcome.note
