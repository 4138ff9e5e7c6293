import json
import os
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from threading import Event

import openai
import pytest
from conftest import CHAT, ROOT, ask, decided, free_port, listening, ready_workers, report, serving, wait_until
from needs import OLD_ALOFT

EXAMPLE = ROOT / "deploy" / "command"


def test_the_example_provider_scales_from_zero_and_back(tmp_path):
    shutil.copy(EXAMPLE / "provider.py", tmp_path)
    (tmp_path / "models.toml").write_text((EXAMPLE / "models.toml").read_text().replace('"30s"', '"1s"'))
    with serving(tmp_path) as base_url:
        assert ask(base_url).startswith("cloud-")
        wait_until(lambda: not report(tmp_path, "audit")["machines"])
    assert not list((tmp_path / "machines").glob("*.json"))


def rented(folder, model="", pool="", boot_seconds=0, program=None):
    """A pool of processes that outlive the gateway. Returns the gateway's environment."""
    shutil.copy(EXAMPLE / "provider.py", folder)
    launcher = folder / "launcher"
    launcher.write_text(f'#!/bin/sh\nsleep {boot_seconds}\nexec "{program or os.environ["ALOFT_BINARY"]}" "$@"\n')
    launcher.chmod(0o755)
    calls = ", ".join(f'{call} = "./provider.py {call}"' for call in ["launch", "list", "terminate"])
    cloud = (
        'provider = "command"\ntier = "spot"\nhourly_usd = 0.04\nmemory = "1 GiB"\nthreads = 1\norphan_timeout = "20s"'
    )
    (folder / "models.toml").write_text(
        f"[cache]\nsize = 0\n{CHAT}{model}\n[pools.cloud]\n{cloud}\ncommand = {{ {calls} }}\n{pool}\n"
    )
    return os.environ | {"ALOFT_BINARY": str(launcher)}


@pytest.fixture
def cloud(tmp_path):
    yield tmp_path
    for record in (tmp_path / "machines").glob("*.json"):
        process = Path("/proc", json.loads(record.read_text())["instance"])
        if process.exists() and (process / "cwd").resolve() == tmp_path:
            os.kill(int(process.name), 9)


class Provider(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        choice = {
            "index": 0,
            "finish_reason": "stop",
            "delta" if request.get("stream") else "message": {"role": "assistant", "content": "Paris"},
        }
        reply = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 1}})
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if request.get("stream") else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {reply}\n\ndata: [DONE]\n\n" if request.get("stream") else reply).encode())

    def log_message(self, *_):
        pass


def test_a_fallback_that_is_paid_by_the_token_answers_while_the_machine_boots(cloud):
    with listening(Provider) as url:
        hosted = f'[models.hosted]\nupstream = "{url}/v1"\ninput_usd_per_million = 1\noutput_usd_per_million = 1'
        model = f'min_replicas = 0\nfallback = "hosted"\nqueue_timeout = "5m"\n{hosted}'
        with serving(cloud, env=rented(cloud, model, boot_seconds=5)) as base_url:
            assert not ask(base_url).startswith("cloud-") and not ready_workers(cloud)
            wait_until(lambda: ask(base_url).startswith("cloud-"))
            assert len(decided(cloud, "launch")) == 1


def test_in_an_overload_the_excess_is_refused_with_the_time_until_the_next_machine(cloud):
    model = 'batch_sequences = 1\nqueue_timeout = "6s"\nslo = { first_token = "1s" }'
    with serving(cloud, env=rented(cloud, model, "max_machines = 2", boot_seconds=12)) as base_url:
        wait_until(lambda: ready_workers(cloud))
        client = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0)

        def refusal(number):
            time.sleep(number / 10)
            try:
                client.completions.create(model="chat", prompt="Once", max_tokens=150, extra_body={"ignore_eos": True})
            except openai.RateLimitError as error:
                return error

        with ThreadPoolExecutor(60) as threads:
            outcomes = list(threads.map(refusal, range(60)))
        shed = [error for error in outcomes if error and "until more machines are ready" in error.message]
        assert None in outcomes and shed and len(decided(cloud, "launch")) == 2
        assert {error.code for error in shed} == {"overloaded"}
        assert 1 < max(int(error.response.headers["retry-after"]) for error in shed) <= 60


def test_what_was_measured_survives_a_crash_and_a_daily_rise_is_learnt_from_the_ledger(cloud):
    environment = rented(cloud, "min_replicas = 0\nidle_timeout = '1s'", "idle_timeout = '1s'", boot_seconds=1)
    with serving(cloud, env=environment) as base_url:
        ask(base_url)
        wait_until(lambda: not report(cloud, "audit")["machines"])
        [measured] = report(cloud, "status")["pools"]
        phases = measured["boot_phases"]
        assert phases["start_seconds"] >= 0.9 and phases["load_seconds"] > 0 and phases["warm_up_seconds"] > 0
        assert sum(phases.values()) == pytest.approx(measured["boot_seconds"], abs=0.01)
        assert "warm-up" in decided(cloud, "ready")[0]
    with serving(cloud, env=environment):
        assert report(cloud, "status")["pools"] == [measured] and not decided(cloud, "launch")

    # On each of the last two days, traffic began a little later than now.
    with closing(sqlite3.connect(cloud / ".aloft" / "aloft.db")) as ledger, ledger:
        ledger.execute("CREATE TEMP TABLE copy AS SELECT * FROM requests")
        for days, seconds in [(3, 0), (2, 300), (2, 600), (1, 300), (1, 600)]:
            ended_at = int((time.time() - days * 86_400 + seconds) * 1e6)
            ledger.execute("UPDATE copy SET id = ?, ended_at = ?, useful_tokens = 3000", [str(ended_at), ended_at])
            ledger.execute("INSERT INTO requests SELECT * FROM copy")
    with serving(cloud, env=environment):
        assert "on earlier days" in wait_until(lambda: decided(cloud, "launch"))[0]


@pytest.mark.needs("old-aloft")
def test_workers_from_an_earlier_commit_serve_on_and_are_replaced_with_no_failed_request(cloud):
    address, pool = f"127.0.0.1:{free_port()}", "min_machines = 2\nmax_machines = 3"
    environment = rented(cloud, pool=pool, program=OLD_ALOFT)
    with serving(cloud, listen=address, program=OLD_ALOFT, env=environment, is_gentle=True):
        wait_until(lambda: len(ready_workers(cloud)) == 2)
        old = {worker["id"] for worker in ready_workers(cloud)}

    rented(cloud, pool=pool, boot_seconds=3)
    with serving(cloud, listen=address, env=environment) as base_url, ThreadPoolExecutor() as threads:
        done, answered_by = Event(), set()

        def keep_asking():
            while not done.is_set():
                answered_by.add(ask(base_url))

        clients = [threads.submit(keep_asking) for _ in range(3)]
        try:
            wait_until(
                lambda: (
                    [worker["outdated"] for worker in ready_workers(cloud)] == [False, False]
                    and not old & {machine["id"] for machine in report(cloud, "audit")["machines"]}
                )
            )
        finally:
            done.set()
        assert [client.result() for client in clients] == [None] * 3
        assert answered_by & old and answered_by - old and len(decided(cloud, "launch")) == 2
