import json
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import openai
import pytest
from huggingface_hub import snapshot_download
from write_gguf import add_byte_level_tokenizer, write_gguf

pytest_plugins = ["needs"]

CHAT = '[models.chat]\nsource = "HuggingFaceTB/SmolLM2-135M-Instruct"\ncontext = 2048\n'
REGISTRY = (
    CHAT
    + """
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
)
# Long enough for the first run's download.
START_LIMIT_SECONDS = 900
LIMIT_SECONDS = 120
ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(folder, *arguments):
    return output(os.environ["ALOFT_BINARY"], *arguments, cwd=folder)


def report(folder, *arguments):
    return json.loads(run(folder, *arguments, "--json"))


def decided(folder, action):
    """The reason for each decision of one kind, newest first."""
    return [decision["reason"] for decision in report(folder, "status")["decisions"] if decision["action"] == action]


def ready_workers(folder):
    return [worker for worker in report(folder, "status")["workers"] if worker["state"] == "ready"]


def wait_until(condition):
    deadline = time.monotonic() + LIMIT_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def ask(base_url, key="unused", model="chat", **options):
    """Returns the worker that answered."""
    client = openai.OpenAI(base_url=base_url, api_key=key, max_retries=0)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.with_raw_response.create(model=model, messages=messages, temperature=0, **options)
    assert "Paris" in reply.parse().choices[0].message.content
    return reply.headers["x-aloft-worker"]


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def listening(handler):
    """Yields the URL of a server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session")
def f16(tmp_path_factory):
    source = Path(
        snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
        )
    )
    path = tmp_path_factory.mktemp("gguf") / "f16.gguf"
    write_gguf(source, path, lambda writer: add_byte_level_tokenizer(writer, source, "smollm"))
    return path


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
def serving(folder, *arguments, listen="127.0.0.1:0", program=None, env=None, is_gentle=False):
    """A gentle stop lets the gateway end the workers that it started."""
    log = folder / "log"
    with log.open("w") as stderr:
        command = [program or os.environ["ALOFT_BINARY"], "serve", "--listen", listen, *arguments]
        server = subprocess.Popen(command, cwd=folder, env=env, stderr=stderr)
    try:
        deadline = time.monotonic() + START_LIMIT_SECONDS
        while not (ready := [line for line in log.read_text().split("\n")[:-1] if '"message":"ready"' in line]):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield json.loads(ready[0])["url"]
    finally:
        if is_gentle:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(LIMIT_SECONDS)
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
