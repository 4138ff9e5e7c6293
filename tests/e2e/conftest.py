import json
import os
import subprocess
import time

import openai
import pytest

REGISTRY = """
[models.chat]
source = "HuggingFaceTB/SmolLM2-135M-Instruct"
context = 1024
aliases = ["gpt-4o-mini"]

[pools.local]
hourly_usd = 0.10
"""
# Long enough for the first run's download.
START_LIMIT_SECONDS = 900


@pytest.fixture(scope="session")
def base_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aloft")
    (folder / "models.toml").write_text(REGISTRY)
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
def client(base_url):
    return openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0)
