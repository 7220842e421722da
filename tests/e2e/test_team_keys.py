"""Keys for a team: the admin API, usage by key, budgets, expiry, allowed models and headers."""

import json
import re
import time

import grpc
import openai
import pytest
import requests

from staffel import Client
from staffel.client.clients import key_header, open_channel
from staffel.database.keys import key_id_of
from staffel.net.mesh_secret import with_metadata
from staffel.v1 import admin_pb2, jobs_pb2
from staffel.v1.admin_pb2_grpc import AdminServiceStub
from tests.support import forking, queue
from tests.support.checkpoints import SMOLLM2
from tests.support.http import error_of
from tests.support.mesh import COMMAND, GREEDY, Mesh, eventually, fresh_prompt, new_key
from tests.support.refusals import refusal
from tests.support.telemetry import summary_of

KEYS = "/v1/admin/keys"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    flags = ["--alias=talk=chat", "--price=*=1000,1000,1000"]
    for name in ("sql", "chat"):  # the fake runner reads no weights
        (folder / name).mkdir()
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4}
        (folder / name / "adapter_config.json").write_text(json.dumps(config))
        (folder / name / "adapter_model.safetensors").touch()
        flags.append(f"--lora={name}={folder / name}")
    flags += ["--routers=2", "--prefill=0"]
    api_key = new_key(folder, "operator", is_admin=True)
    with Mesh.fake(folder, SMOLLM2, *flags, api_key=api_key, step_seconds=0.002) as mesh:
        yield mesh


def create(mesh, tenant, **options):
    return mesh.http("POST", KEYS, json={"tenant": tenant, **options}).json()["secret"]


def ask(mesh, secret, router=0, **body):
    body = {"model": mesh.model, "prompt": [5] * 6, "max_tokens": 4, **GREEDY, **body}
    url = f"{mesh.router_url(router)}/v1/completions"
    return requests.post(url, json=body, headers=key_header(secret), timeout=60)


def run(*arguments):
    result = forking.run([*COMMAND, *arguments])
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_keys_share_a_cache_and_get_their_own_bills(keyed):
    ann, bob = (create(keyed, "sharing", name=name) for name in ("ann", "bob"))
    prompt = fresh_prompt(40, "sharing", 200)
    for secret, cached in [(ann, 0), (bob, 32)]:
        usage = ask(keyed, secret, prompt=prompt).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached
    queue.ended(keyed, queue.submit(keyed, [prompt], api_key=bob))
    with Client(keyed.url, api_key=ann) as client:
        eventually(lambda: [line.requests for line in client.usage()] == [3])
        lines = {x.key_name: (x.requests, x.queued_tokens) for x in client.usage(by_key=True)}
    assert lines == {"ann": (1, 0), "bob": (2, 44)}
    own = keyed.http("GET", f"/v1/usage?key_id={key_id_of(ann)}", key_header(ann))
    assert [line["requests"] for line in own.json()["lines"]] == [1]
    error_of(keyed.http("GET", KEYS, key_header(ann)), 403)


@pytest.mark.parametrize(
    "options",
    [
        {"tenant": "a b"},
        {"budget_dollar": 1},
        {"budget_dollars": "NaN"},
        {"budget_period": "week"},
        {"expires_at": 1},
        {"models": []},
        {"name": "\0"},
        {"requests_per_minute": 0},
    ],
)
def test_a_bad_option_is_refused_by_name(keyed, options):
    error = error_of(keyed.http("POST", KEYS, json={"tenant": "a"} | options))
    assert [error["param"]] == list(options)


def test_an_empty_expiry_makes_no_lasting_key(tmp_path):
    assert "--expires takes" in refusal(tmp_path, "keys", "create", "a", "--expires=")


def test_rate_limit_headers(keyed):
    secret = create(keyed, "headers", requests_per_minute=1, tokens_per_minute=60)
    for status in (200, 429):
        headers = (response := ask(keyed, secret)).headers
        assert response.status_code == status
        assert (headers["x-ratelimit-limit-requests"], headers["x-ratelimit-limit-tokens"]) == (
            "1",
            "60",
        )
        assert headers["x-ratelimit-remaining-requests"] == "0"
        assert 50 <= int(headers["x-ratelimit-remaining-tokens"]) < 60
        assert re.fullmatch(r"1m0s|5\ds", headers["x-ratelimit-reset-requests"])
    assert "x-ratelimit-limit-tokens" not in keyed.http("GET", "/v1/models").headers


@pytest.mark.full
def test_the_admin_api_over_grpc(team):
    with open_channel(team.url) as channel:
        admin = AdminServiceStub(with_metadata(channel, key_header(team.api_key)))
        options = {"name": "ci", "requests_per_minute": 1, "models": [team.model]}
        made = admin.CreateKey(admin_pb2.CreateKeyRequest(tenant="grpc", options=options))
        assert made.key in admin.ListKeys(admin_pb2.ListKeysRequest()).keys
        assert [ask(team, made.secret).status_code for _ in range(2)] == [200, 429]
        change = admin_pb2.UpdateKeyRequest(
            id=made.key.id, options={"budget_dollars": "2.50"}, clear=["requests_per_minute"]
        )
        assert admin.UpdateKey(change).key.options == admin_pb2.KeyOptions(
            name="ci", budget_dollars="2.5", budget_period="month", models=[team.model]
        )
        eventually(lambda: ask(team, made.secret).ok, 5)
        other = AdminServiceStub(with_metadata(channel, key_header(made.secret)))
        for stub, key_id, code in [
            (other, made.key.id, "PERMISSION_DENIED"),
            (admin, "", "NOT_FOUND"),
        ]:
            with pytest.raises(grpc.RpcError) as refused:
                stub.RevokeKey(admin_pb2.RevokeKeyRequest(id=key_id))
            assert refused.value.code().name == code
        assert admin.RevokeKey(admin_pb2.RevokeKeyRequest(id=made.key.id)).key.revoked_unix_seconds
    eventually(lambda: ask(team, made.secret).status_code == 401)


@pytest.mark.full
def test_anonymous_callers_cannot_make_keys(wide):
    error_of(wide.http("POST", KEYS, json={"tenant": "a"}), 403)


@pytest.mark.full
def test_the_commands_need_no_database(team, tmp_path):
    remote = f"--url={team.url}", f"--api-key={team.api_key}"
    flags = "--name==ann", "--budget-dollars=5", "--expires=30d", f"--model={team.model}"
    secret = run("keys", "create", "cli", *flags, *remote).strip()
    assert ask(team, secret).ok
    run("keys", "update", secret, "--budget-tokens=99", "--clear=expires", *remote)
    listed = run("keys", "list", "--json", *remote)
    assert listed == run("keys", "list", "--json", f"--state-dir={team.folder}")
    key = json.loads(listed)["keys"][-1]
    assert (key["expires_at"], key["budget_tokens"], key["spent_dollars"]) == (None, 99, "0.01")
    assert "$0.010000" in run("keys", "list", *remote)
    usage = "usage", "--by-key", f"--key={key['id']}"
    assert run(*usage, "--csv", *remote).splitlines()[1].endswith(f"{key['id']},'=ann")
    assert run(*usage, *remote) == run(*usage, f"--state-dir={team.folder}")
    assert "admin key" in refusal(tmp_path, "keys", "list", remote[0], f"--api-key={secret}")
    run("keys", "revoke", key["id"], *remote)
    error_of(ask(team, secret), 401)
    assert re.search(rf"decode .* yes +{team.model}", run("status", *remote))


@pytest.mark.full
def test_a_budget_holds_across_routers_and_restarts(team):
    secret = create(team, "budget", budget_dollars="0.02")  # two requests
    assert [ask(team, secret).status_code for _ in range(3)] == [200, 200, 429]
    time.sleep(1.5)
    assert error_of(ask(team, secret, router=1), 429)["code"] == "insufficient_quota"
    team.restart("router")
    eventually(lambda: team.http("GET", "/health").ok)
    sdk = openai.OpenAI(base_url=f"{team.router_url()}/v1", api_key=secret)
    with sdk, pytest.raises(openai.RateLimitError, match=r"budget of \$0.02") as refused:
        sdk.responses.create(model=team.model, input="a")
    assert refused.value.response.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(grpc.RpcError, match="budget"):
        queue.submit(team, [[5]], api_key=secret)
    team.http("POST", f"{KEYS}/{key_id_of(secret)}", json={"budget_dollars": 1})
    eventually(lambda: ask(team, secret).ok)


@pytest.mark.full
def test_a_job_waits_for_its_keys_budget(team):
    secret = create(team, "queued-budget", budget_tokens=100)
    job = queue.submit(team, [[n] for n in range(1, 1500)], 100, api_key=secret)

    def count_once_it_stands():
        """Routers learn of the spending about a second late, so a shorter pause proves nothing."""
        before = queue.get(team, job).succeeded_count
        time.sleep(2)
        is_running = any(router["running_items"] for router in team.status("router"))
        return not is_running and queue.get(team, job).succeeded_count == before and before

    done = eventually(count_once_it_stands, 60)
    assert done < job.item_count
    team.http("POST", f"{KEYS}/{key_id_of(secret)}", json={"budget_tokens": None})
    eventually(lambda: queue.get(team, job).succeeded_count > done)
    queue.service_of(team).CancelJob(jobs_pb2.CancelJobRequest(id=job.id))


@pytest.mark.full
def test_expiry_ends_calls_and_jobs(team):
    secret = create(team, "expiring", expires_at=int(time.time()) + 3)
    job = queue.submit(team, [[5]], 8000, api_key=secret)
    assert "has expired" in ask(team, secret, max_tokens=8000, stream=True).text
    assert queue.ended(team, job).state == jobs_pb2.JOB_STATE_CANCELLED
    assert "has expired" in error_of(refused := ask(team, secret), 401)["message"]
    assert summary_of(team, refused.headers["x-request-id"])["key_id"] == key_id_of(secret)
    error_of(team.http("POST", f"{KEYS}/{key_id_of(secret)}", json={"expires_at": None}))


@pytest.mark.full
def test_a_key_sees_and_uses_only_its_models(team):
    secret = create(team, "narrow", models=["talk"])
    own, cloudflare = key_header(secret), "/client/v4/accounts/a/ai"
    for path, items, name in [
        ("/v1/models", "data", "id"),
        ("/v1/codex/models", "models", "slug"),
        (f"{cloudflare}/models/search", "result", "name"),
    ]:
        assert [each[name] for each in team.http("GET", path, own).json()[items]] == [
            "chat",
            "talk",
        ]
    with Client(team.url, api_key=secret) as client:
        assert [model.name for model in client.models()] == ["chat"]
        assert list(client.complete("a", max_tokens=1))
    messages = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for model in ("chat", "talk", "sql", team.model):
        for path, body in [
            ("/v1/chat/completions", messages),
            ("/v1/messages", messages),
            ("/v1/messages/count_tokens", messages),
            ("/v1/responses", {"input": "a", "max_output_tokens": 1}),
            ("/v1/responses", {"input": "a", "max_output_tokens": 1, "background": True}),
            ("/tokenize", {"prompt": "a"}),
            ("/detokenize", {"tokens": [5]}),
            (f"{cloudflare}/run/{model}", messages),
            (f"{cloudflare}/run/{model}?queueRequest=true", {"requests": [messages]}),
        ]:
            response = team.http("POST", path, own, json=body | {"model": model})
            assert response.ok == (model in ("chat", "talk")), (path, response.text)
            assert response.ok or 'this key; these are: chat"' in response.text
    error_of(team.http("GET", "/v1/models/sql", own), 404)
    items = [{"complete": {"model": m, "prompt": "a", "max_tokens": 1}} for m in ("sql", "chat")]
    parts = iter([jobs_pb2.SubmitJobRequest(items=items)])
    job = queue.ended(team, queue.service_of(team, secret).SubmitJob(parts).job)
    assert (job.model, job.succeeded_count, job.failed_count) == ("chat", 1, 1)
