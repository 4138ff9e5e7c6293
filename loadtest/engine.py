"""Compares vLLM as a managed engine with the same vLLM called directly, on the CPU.

    VLLM_PYTHON=~/.cache/aloft/vllm-venv/bin/python python loadtest/engine.py target/release/aloft

tests/engines installs that Python. Both servers stay up and take turns, and the direct one has no plug-in. It takes
about ten minutes.
"""

import json
import os
import signal
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from compare import Workload
from gateway import WAIT_LIMIT_SECONDS, serving

MODEL, CONTEXT, KV_BYTES = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 1 << 30
COMMAND = [os.environ.get("VLLM_PYTHON", "python3"), "-m", "vllm.entrypoints.openai.api_server"]
REGISTRY = f"""
[cache]
size = 0
[pools.local]
hourly_usd = 1
[models.m]
source = "{MODEL}"
precision = "f32"
context = {CONTEXT}
kv_cache = "{KV_BYTES} B"
engine = {{ kind = "vllm", command = {json.dumps(COMMAND)}, args = ["--enforce-eager"] }}
"""
WORKLOAD, ROUNDS = Workload(concurrency=16, requests=16, input_tokens=16, output_tokens=64), 7
FIRST_TOKEN_PAIRS = 200


@contextmanager
def direct() -> Iterator[str]:
    """Yields its address, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--model {MODEL} --served-model-name m --host 127.0.0.1 --port {port} --max-model-len {CONTEXT}"
    flags += f" --kv-cache-memory-bytes {KV_BYTES} --dtype float32 --enforce-eager --disable-uvicorn-access-log"
    settings = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_HOST_IP": "127.0.0.1"}
    environment = os.environ | settings | {"VLLM_NO_USAGE_STATS": "1"}
    server = subprocess.Popen([*COMMAND, *flags.split()], env=environment, stdout=subprocess.DEVNULL, process_group=0)
    try:
        deadline = time.monotonic() + WAIT_LIMIT_SECONDS
        while True:
            try:
                first_token_ms(f"127.0.0.1:{port}", 0)
                break
            except OSError:
                assert server.poll() is None and time.monotonic() < deadline, "vLLM did not start"
                time.sleep(1)
        yield f"127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def first_token_ms(address: str, number: int) -> float:
    body = {"model": "m", "prompt": f"{number:03} is", "max_tokens": 1, "temperature": 0, "stream": True}
    with closing(HTTPConnection(address, timeout=WAIT_LIMIT_SECONDS)) as connection:
        started = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        first = next(line for line in response if line.startswith(b"data:"))
        elapsed = time.perf_counter() - started
        assert b'"choices"' in first, first
        response.read()
    return elapsed * 1e3


def compare(name: str, own: list[float], theirs: list[float], gaps: list[float]) -> None:
    low, middle, high = statistics.quantiles(gaps, n=4)
    medians = f"{statistics.median(own):.1f} | {statistics.median(theirs):.1f}"
    print(f"| {name} | {medians} | {middle:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


def main() -> None:
    with serving(REGISTRY, __doc__) as gateway, direct() as vllm:
        times: dict[str, list[float]] = {gateway.address: [], vllm: []}
        rates: dict[str, list[float]] = {gateway.address: [], vllm: []}
        # Each goes first in every other round.
        for number in range(FIRST_TOKEN_PAIRS):
            for address in sorted(times, reverse=number % 2 == 1):
                times[address].append(first_token_ms(address, number))
        for number in range(ROUNDS + 1):
            for address in sorted(rates, reverse=number % 2 == 1):
                rate = WORKLOAD.tokens_per_second(str(gateway.binary), f"http://{address}")
                rates[address] += [rate] if number > 0 else []

    print("| Measure | aloft | Direct | Median of the pairs (quartiles) |\n|---|---|---|---|")
    own, theirs = times.values()
    compare("TTFT, ms, and the difference", own, theirs, [a - b for a, b in zip(own, theirs, strict=True)])
    own, theirs = rates.values()
    compare("Tokens a second, and the ratio", own, theirs, [a / b for a, b in zip(own, theirs, strict=True)])


if __name__ == "__main__":
    main()
