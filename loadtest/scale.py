"""Measures time and memory at ten times the usual size, and the pace of streams while a long prompt is prefilled.

    python loadtest/scale.py target/release/aloft

It starts gateways of its own on loopback, and takes about five minutes.
"""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import pairwise

from gateway import WAIT_LIMIT_SECONDS, Gateway, serving

REGISTRY = '[models.m]\nsource = "HuggingFaceTB/SmolLM2-360M-Instruct"'
# That model's multiply-adds: for each token, for each position that a token attends to, and for each row of logits.
PER_TOKEN, PER_POSITION, PER_ANSWER_TOKEN = 314_572_800, 61_440, 47_185_920
# Clients, tokens in and tokens out.
SIZES = [(1, 800, 1), (1, 8000, 1), (16, 64, 32), (160, 64, 32)]
STREAMS, LONG_PROMPT = 4, 3000


def request(tokens_in: int, tokens_out: int) -> dict[str, object]:
    prompt = [random.randrange(100, 30_000) for _ in range(tokens_in)]
    return {"model": "m", "prompt": prompt, "max_tokens": tokens_out, "ignore_eos": True}


def measure(clients: int, tokens_in: int, tokens_out: int) -> str:
    with serving(REGISTRY, __doc__) as gateway, ThreadPoolExecutor(clients) as pool:
        idle, started = gateway.peak_mib(), time.monotonic()
        list(pool.map(lambda _: gateway.post("/v1/completions", request(tokens_in, tokens_out)), range(clients)))
        seconds, grown = time.monotonic() - started, gateway.peak_mib() - idle
    tokens = tokens_in + tokens_out - 1
    work = clients * (tokens * (PER_TOKEN + PER_POSITION * tokens / 2) + tokens_out * PER_ANSWER_TOKEN)
    return f"| {clients} × {tokens_in}, {tokens_out} | {seconds:.1f} | {work / seconds / 1e9:.0f} | {grown:.0f} |"


def token_times(gateway: Gateway, ended: list[float]) -> list[float]:
    # With logprobs, a token that is half a character has a chunk too.
    body = json.dumps({**request(16, 2000), "stream": True, "logprobs": 0})
    with closing(HTTPConnection(gateway.address, timeout=WAIT_LIMIT_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", body)
        times = []
        for line in connection.getresponse():
            if ended:
                break
            if line.startswith(b"data:"):
                times.append(time.monotonic())
        return times


def pace() -> str:
    ended: list[float] = []
    with serving(REGISTRY, __doc__) as gateway, ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(token_times, gateway, ended) for _ in range(STREAMS)]
        time.sleep(2)
        started = time.monotonic()
        gateway.post("/v1/completions", request(LONG_PROMPT, 1))
        ended.append(time.monotonic())
        gaps = [(b - a) * 1e3 for stream in streams for a, b in pairwise(stream.result()) if a > started]
    late = sum(gap > 100 for gap in gaps) / len(gaps)
    return (
        f"While {LONG_PROMPT} tokens were prefilled in {ended[0] - started:.1f} s, {STREAMS} streams had a token every "
        f"{statistics.mean(gaps):.0f} ms. {late:.0%} of gaps were over 100 ms, and the longest was {max(gaps):.0f} ms."
    )


def main() -> None:
    print("| Clients × tokens in, out | Seconds | G multiply-adds a second | MiB over idle |\n|---|---|---|---|")
    for size in SIZES:
        print(measure(*size), flush=True)
    print(pace())


if __name__ == "__main__":
    main()
