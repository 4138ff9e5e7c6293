"""Measures a quiet workload alone, and then beside every kind of noisy neighbour at once, under a memory cap.

    python loadtest/neighbours.py target/release/aloft

noise.py has the neighbours. The run fails if the gateway passes the cap, or refuses a quiet request or a health check.
It takes about five minutes.
"""

import json
import multiprocessing
import os
import random
import signal
import socket
import statistics
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

from gateway import WAIT_LIMIT_SECONDS, Gateway, serving
from noise import Noise

# For the whole process: the default `request_memory`, the embedded worker's `memory`, and 256 MiB for the rest.
MEMORY_CAP_MIB = 1_024 + 768 + 256
PROBES, PROMPT_TOKENS, NEW_TOKENS = 200, 64, 16
PRIORITIES = {"quiet": "interactive", "trickle": "critical", "compute": "background"}
PRIORITIES |= dict.fromkeys(["large", "stalled", "stored"], "interactive")
REGISTRY = """
[pools.local]
hourly_usd = 1
memory = "768 MiB"
[models.m]
source = "HuggingFaceTB/SmolLM2-135M-Instruct"
[models.embed]
source = "sentence-transformers/all-MiniLM-L6-v2"
[models.rerank]
source = "cross-encoder/ms-marco-MiniLM-L6-v2"
[models.up]
upstream = "http://127.0.0.1:%d/v1"
""" + "".join(f'[workloads.{name}]\npriority = "{priority}"\n' for name, priority in PRIORITIES.items())


@dataclass(frozen=True)
class Probe:
    first_token_ms: float
    per_token_ms: float
    usd_per_million: float
    health_ms: float


def probe(gateway: Gateway, key: str) -> Probe:
    prompt = [random.randrange(100, 30_000) for _ in range(PROMPT_TOKENS)]
    body = {"model": "m", "prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    time.sleep(random.uniform(0.05, 0.25))
    asked = time.perf_counter()
    gateway.send("GET", "/health")
    started = time.perf_counter()
    with closing(HTTPConnection(gateway.address, timeout=WAIT_LIMIT_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        chunks = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    (first, _), (last, usage) = chunks[0], chunks[-1]
    cost = json.loads(usage.removeprefix(b"data:"))["usage"]["cost"] / (PROMPT_TOKENS + NEW_TOKENS)
    return Probe((first - started) * 1e3, (last - first) * 1e3 / (NEW_TOKENS - 1), cost * 1e6, (started - asked) * 1e3)


def summary(probes: list[Probe]) -> dict[str, float]:
    first_tokens = [each.first_token_ms for each in probes]
    return {
        "Median TTFT, ms": statistics.median(first_tokens),
        "p99 TTFT, ms": statistics.quantiles(first_tokens, n=100)[98],
        "Mean TPOT, ms": statistics.mean(each.per_token_ms for each in probes),
        "Cost, $ per million tokens": statistics.mean(each.usd_per_million for each in probes),
        "Slowest `/health`, ms": max(each.health_ms for each in probes),
    }


def enforce_cap(gateway: Gateway, stop: threading.Event) -> None:
    while not stop.wait(0.05):
        if gateway.peak_mib() > MEMORY_CAP_MIB:
            print(f"The gateway passed the cap of {MEMORY_CAP_MIB} MiB.")
            return os.kill(gateway.pid, signal.SIGKILL)


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        upstream_port = free.getsockname()[1]
    with serving(REGISTRY % upstream_port, __doc__) as gateway:
        keys = {name: gateway.command("keys", "create", name).strip() for name in PRIORITIES}
        noise, stop = multiprocessing.Process(target=Noise(gateway, keys).run, args=(upstream_port,)), threading.Event()
        alone = summary([probe(gateway, keys["quiet"]) for _ in range(PROBES)])
        alone["Peak memory, MiB"] = gateway.peak_mib()
        noise.start()
        threading.Thread(target=enforce_cap, args=(gateway, stop)).start()
        try:
            time.sleep(2)
            beside = summary([probe(gateway, keys["quiet"]) for _ in range(PROBES)])
            beside["Peak memory, MiB"] = gateway.peak_mib()
            assert noise.is_alive(), "the noise has stopped"
        finally:
            stop.set()
            noise.kill()
        print(gateway.command("cost", "--by", "workload,model"))
    print("| Measure | Alone | Beside the noise | Ratio |\n|---|---|---|---|")
    for name, own in alone.items():
        print(f"| {name} | {own:.4g} | {beside[name]:.4g} | {beside[name] / own:.2f} |")


if __name__ == "__main__":
    main()
