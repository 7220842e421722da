"""Kills and freezes each service in turn, under streams and jobs. `make soak` runs 20 minutes:

python -m tests.e2e.chaos [SEED]
"""

import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from statistics import median

import grpc
import psutil

from tests.support import queue
from tests.support.chat_models import VOCAB_SIZE
from tests.support.mesh import Answer, Mesh, eventually, fresh_prompt
from tests.support.pictures import noise, saved, user, write_seeing_kimi_folder
from tests.support.schemas import varied_options

ROLES = ("decode", "router", "prefill", "kv-transfer", "cache-index", "capacity-monitor")
ITEM_COUNT, ITEM_TOKENS = 12, 40
ROUTER_SURVIVES_SECONDS = 3
HYBRID = {"bounded": (1, True, 16), "step_seconds": 0.003, "token_seconds": 0.0001}


def case(seed):
    """A sampled chat, with stop strings, a schema or tools. Every fifth has an image."""
    chooser = random.Random(seed)
    text = " ".join(map(str, fresh_prompt(chooser.choice([3, 100, 400]), seed)))
    images = [saved(noise(seed))] * (seed % 5 == 0)
    options = {"messages": [user(text, *images)], "seed": seed, "max_tokens": 300}
    if seed % 2:
        return options | {"ignore_eos": True, "stop": ["e a", "!#"], "reasoning_effort": "none"}
    structured = varied_options(seed // 2)
    if wanted := structured.get("response_format"):
        structured["response_format"] = {"json_schema": wanted["json_schema"]["schema"]}
    return options | structured | ({"reasoning_effort": "none"} if seed % 4 else {})


def comparable(responses):
    answer = Answer(responses)
    return answer.token_ids, answer.reasoning, answer.text, answer.calls, answer.finish_reason


class Load:
    def __init__(self, mesh, seed):
        self.mesh, self.seed = mesh, seed
        self.is_over = threading.Event()
        self.router_deaths = []  # [time of the kill, time of recovery]
        self.counts, self.jobs = Counter(), []
        self.cases = [case(seed * 100 + number) for number in range(24)]
        self.prompts = [fresh_prompt(50, (seed, n), VOCAB_SIZE) for n in range(ITEM_COUNT)]
        with ThreadPoolExecutor(8) as pool:
            self.expected = list(pool.map(lambda c: comparable(list(self._chat(c))), self.cases))
            self.answers = list(
                pool.map(lambda p: mesh.complete(p, ITEM_TOKENS).token_ids, self.prompts)
            )

    def stream(self, number):
        chooser = random.Random(f"{self.seed} {number}")
        while not self.is_over.is_set():
            index, started, responses = chooser.randrange(len(self.cases)), time.monotonic(), []
            options = {
                "cache_salt": str(chooser.randrange(20)),
                "session": str(chooser.randrange(50)),
            }
            try:
                responses += self._chat(self.cases[index] | options)
            except grpc.RpcError:
                if not any(end >= started for _, end in self.router_deaths):
                    raise
                self.counts["streams that lost a router"] += 1
                time.sleep(0.1)
            else:
                assert comparable(responses) == self.expected[index]
                self.counts["streams"] += 1

    def submit(self):
        for number in count():
            while True:  # retry with the same key, since a failed call may have made the job
                try:
                    self.jobs.append(
                        queue.submit(
                            self.mesh, self.prompts, ITEM_TOKENS, idempotency_key=str(number)
                        )
                    )
                    break
                except grpc.RpcError as error:
                    if error.code().name not in ("UNAVAILABLE", "INTERNAL"):
                        raise
                    time.sleep(0.2)
            if self.is_over.wait(1.5):
                return

    def check_jobs(self):
        for job in self.jobs:
            assert queue.ended(self.mesh, job).succeeded_count == ITEM_COUNT
            assert queue.token_ids(self.mesh, job) == self.answers
        billed = sum(line.queued_tokens for line in self.mesh.client.usage())
        assert billed == len(self.jobs) * ITEM_COUNT * (50 + ITEM_TOKENS)

    def _chat(self, options):
        return self.mesh.client.chat(model=self.mesh.model, timeout=100, **options)


def strike(load, role, is_kill, chooser):
    """Kill or freeze a service. Only a role's first is killed, so the others can show leaks."""
    mesh = load.mesh
    seconds = 7 if role == "decode" else chooser.choice(load.freezes)
    # The launcher kills a router that stays frozen.
    is_fatal = is_kill or (role == "router" and seconds > ROUTER_SURVIVES_SECONDS)
    window = [time.monotonic(), float("inf")]
    if is_fatal and role == "router":
        load.router_deaths.append(window)
    if is_kill:
        mesh.restart(role)
    else:
        has_choice = role in ("router", "decode") and not is_fatal
        child = mesh.child(role, chooser.randrange(2) if has_choice else 0)
        child.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        if is_fatal:
            eventually(lambda: not child.is_running())
        else:
            child.send_signal(signal.SIGCONT)
        mesh.wait_until_whole()
    window[1] = time.monotonic()


def run(folder, seed, fault_count, seconds, freezes=(2,)):
    """Returns counts, and the memory after each fault of the processes that were never killed."""
    chooser, model = random.Random(seed), write_seeing_kimi_folder(folder / "kimi")
    flags = ("--routers=2", "--decode=2", "--step-tokens=64", "--kv-cache-tokens=32768")
    flags += ("--max-model-len=4096", "--store-bytes=2MB", "--disk-bytes=4MB")
    with Mesh.fake(folder, model, *flags, **HYBRID) as mesh:
        load, memory = Load(mesh, seed), []
        load.freezes = freezes
        survivors = {role: mesh.child(role, -1) for role in ("router", "decode", "envoy")}
        survivors["launcher"] = psutil.Process(mesh.process.pid)
        with ThreadPoolExecutor(7) as pool:
            clients = [pool.submit(load.submit), *(pool.submit(load.stream, n) for n in range(6))]
            try:
                started = time.monotonic()
                for number in range(fault_count):
                    time.sleep(
                        max(
                            chooser.random(),
                            started + seconds * number / fault_count - time.monotonic(),
                        )
                    )
                    rounds, place = divmod(number, len(ROLES))
                    strike(load, ROLES[place], rounds % 2 == 0, chooser)
                    memory.append({role: p.memory_info().rss for role, p in survivors.items()})
                    for client in clients:
                        client.done() and client.result()
                time.sleep(max(0, started + seconds - time.monotonic()))
            finally:
                load.is_over.set()
            for client in clients:
                client.result()
        load.check_jobs()
        mesh.wait_until_idle()
        assert not any(router["running_items"] for router in mesh.status("router"))
        assert mesh.status("router")[1]["failovers"] + mesh.status("router")[0]["failovers"]
        assert load.counts["streams"] > 2 * fault_count
        return load.counts + Counter(faults=fault_count, jobs=len(load.jobs)), memory


def soak(seed="1"):
    with tempfile.TemporaryDirectory() as folder:
        counts, memory = run(Path(folder), int(seed), 120, 20 * 60, freezes=(2, 6, 12))
    print(dict(counts))
    quarter, growths = len(memory) // 4, []
    for role in memory[0]:
        early, late = (
            median(m[role] for m in part)
            for part in (memory[quarter : 2 * quarter], memory[-quarter:])
        )
        print(
            f"{role}: {early / 1e6:.0f} MB in the second quarter, {late / 1e6:.0f} MB in the last"
        )
        growths.append(late / early)
    assert max(growths) < 1.1


if __name__ == "__main__":
    soak(*sys.argv[1:])
