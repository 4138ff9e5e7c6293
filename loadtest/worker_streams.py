"""Measures the path through workers: what a token costs the gateway, and how long it takes, with 2,000 streams.

    pip install ormsgpack websockets
    python loadtest/worker_streams.py target/release/aloft

The gateway is real. Its workers are scripted, and give each stream 20 tokens a second. It takes about a minute.
"""

import json
import multiprocessing
import select
import socket
import statistics
import threading
import time
from multiprocessing.sharedctypes import Synchronized

import scripted
from gateway import Gateway, serving

WORKERS, STREAMS, TIMED_STREAMS = 100, 2_000, 20
PHASE_SECONDS = 10
REGISTRY = f"""
{scripted.pool(WORKERS)}
[models.m]
source = "HuggingFaceTB/SmolLM2-135M-Instruct"
min_replicas = {WORKERS}
max_queue = {STREAMS}
"""


def read_streams(address: str, count: int, tokens: "Synchronized[int]") -> None:
    scripted.allow_more_files()
    host, port = address.rsplit(":", 1)
    body = json.dumps({"model": "m", "prompt": [100], "max_tokens": 600, "stream": True})
    request = f"POST /v1/completions HTTP/1.1\r\nhost: {address}\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    streams, poll = {}, select.poll()
    for _ in range(count):
        stream = socket.create_connection((host, int(port)))
        stream.sendall(request.encode())
        streams[stream.fileno()] = stream
        poll.register(stream, select.POLLIN)
        time.sleep(0.001)
    while ready := poll.poll():
        tokens.value += sum(streams[file].recv(1 << 16).count(b"data: ") for file, _ in ready)
        # Reading in rounds leaves the cores to the gateway.
        time.sleep(scripted.STEP_SECONDS)


def measure(gateway: Gateway, streams: int, delays: list[float], tokens: "Synchronized[int]") -> None:
    time.sleep(5)
    first, counted, used = len(delays), tokens.value, gateway.cpu_seconds()
    time.sleep(PHASE_SECONDS)
    seen = delays[first:]
    delivered = tokens.value - counted + len(seen)
    micros = (gateway.cpu_seconds() - used) / delivered * 1e6
    median, slow = statistics.median(seen), statistics.quantiles(seen, n=100)[98]
    rate = delivered / PHASE_SECONDS
    print(f"| {streams:,} | {rate:,.0f} | {micros:.0f} | {median:.1f} | {slow:.1f} | {gateway.peak_mib():.0f} |")


def main() -> None:
    with serving(REGISTRY, __doc__) as gateway, scripted.workers(gateway, WORKERS):
        delays: list[float] = []
        stop, tokens = threading.Event(), multiprocessing.Value("q", 0)
        crowd = multiprocessing.Process(target=read_streams, args=(gateway.address, STREAMS - TIMED_STREAMS, tokens))
        for _ in range(TIMED_STREAMS):
            threading.Thread(target=scripted.time_tokens, args=(gateway, "m", delays, stop)).start()
        try:
            print("| Streams | Tokens/s | Gateway CPU for each token, µs | Median delay, ms | p99, ms | Peak MiB |")
            print("|---" * 6 + "|")
            measure(gateway, TIMED_STREAMS, delays, tokens)
            crowd.start()
            measure(gateway, STREAMS, delays, tokens)
        finally:
            stop.set()
            time.sleep(1)
            if crowd.is_alive():
                crowd.kill()


if __name__ == "__main__":
    main()
