import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

REGISTRY = """
[models.chat]
source = "HuggingFaceTB/SmolLM2-135M-Instruct"
context = 2048
aliases = ["gpt-4o-mini"]

[models.embed]
source = "sentence-transformers/all-MiniLM-L6-v2"

[pools.local]
hourly_usd = 0.10

[workloads.limited]
limits = { requests_per_minute = 1 }

[workloads.broke]
budget = { usd = 0 }
"""
# Long enough for the first run's download.
START_LIMIT_SECONDS = 900
LIMIT_SECONDS = 120
FIXTURES = Path(__file__).parents[1] / "fixtures"


def run(folder, *arguments):
    command = [os.environ["ALOFT_BINARY"], *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def wait_until(condition):
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aloft")
    (folder / "models.toml").write_text(REGISTRY)
    return folder


@pytest.fixture(scope="session")
def aloft(folder):
    def run(*arguments):
        return subprocess.run([os.environ["ALOFT_BINARY"], *arguments], cwd=folder, capture_output=True, text=True)

    return run


@pytest.fixture(scope="session")
def base_url(folder):
    with serving(folder) as url:
        yield url


@contextmanager
def serving(folder):
    log = folder / "log"
    with log.open("w") as stderr:
        command = [os.environ["ALOFT_BINARY"], "serve", "--listen", "127.0.0.1:0"]
        server = subprocess.Popen(command, cwd=folder, stderr=stderr)
    try:
        deadline = time.monotonic() + START_LIMIT_SECONDS
        while not (ready := [line for line in log.read_text().split("\n")[:-1] if '"message":"ready"' in line]):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield json.loads(ready[0])["url"]
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="session")
def client_of(aloft, base_url):
    def client_of(workload):
        return openai.OpenAI(base_url=base_url, api_key=aloft("keys", "create", workload).stdout.strip(), max_retries=0)

    return client_of


@pytest.fixture(scope="session")
def client(client_of):
    return client_of("default")
