"""Measures how long a reload delays tokens, and how long a plan takes, with 200 models on 1,000 workers.

    pip install ormsgpack websockets
    python loadtest/reload.py target/release/aloft

The gateway is real. Its workers are scripted: they speak the worker protocol over loopback, and run no model. It takes
about two minutes.
"""

import re
import statistics
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from itertools import cycle

import scripted
from gateway import WAIT_LIMIT_SECONDS, Gateway, serving

WORKERS, MODELS, ADDED_MODELS = 1_000, 200, 40
STREAMS = 20
# Short requests, to every model in turn, so that the plan has to place them all.
SHORT_REQUESTS_A_SECOND = 20
PHASE_SECONDS, RELOADS = 10, 4


def registry(models: int) -> str:
    text = "[cache]\nsize = 0\n" + scripted.pool(WORKERS)
    model = 'source = "HuggingFaceTB/SmolLM2-135M-Instruct"\nmin_replicas = 0\n'
    return text + "".join(f"[models.m{number}]\n{model}" for number in range(models))


def ask_every_model(gateway: Gateway, stop: threading.Event) -> None:
    for model in cycle(range(MODELS)):
        request = {"model": f"m{model}", "prompt": [100], "max_tokens": 200}
        threading.Thread(target=gateway.post, args=("/v1/completions", request), daemon=True).start()
        if stop.wait(1 / SHORT_REQUESTS_A_SECOND):
            return


def tick_counts(gateway: Gateway) -> dict[str, float]:
    """The histogram of the controller's ticks: its `sum`, its `count`, and each bucket by its bound."""
    with closing(HTTPConnection(gateway.address, timeout=WAIT_LIMIT_SECONDS)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    series = re.findall(r'^aloft_control_tick_seconds_(?:bucket\{le="(.+)"\}|(\w+)) (\S+)$', text, re.MULTILINE)
    return {bound or name: float(value) for bound, name, value in series}


def measure(gateway: Gateway, name: str, delays: list[float], reloads: int) -> float:
    """Prints a row, and returns the longest delay."""
    before, first = tick_counts(gateway), len(delays)
    for number in range(RELOADS):
        if number < reloads:
            (gateway.folder / "models.toml").write_text(registry(MODELS + ADDED_MODELS * (1 - number % 2)))
            gateway.command("reload")
        time.sleep(PHASE_SECONDS / RELOADS)
    seen = delays[first:]
    ticks = {key: value - before[key] for key, value in tick_counts(gateway).items()}
    print(
        f"| {name} | {len(seen)} | {statistics.median(seen):.1f} | {max(seen):.1f} "
        f"| {ticks['sum'] / ticks['count'] * 1e3:.1f} | {ticks['0.01'] / ticks['count']:.0%} |",
        flush=True,
    )
    return max(seen)


def main() -> None:
    with serving(registry(MODELS), __doc__) as gateway, scripted.workers(gateway, WORKERS):
        delays: list[float] = []
        stop = threading.Event()
        clients = [
            threading.Thread(target=scripted.time_tokens, args=(gateway, f"m{model}", delays, stop))
            for model in range(STREAMS)
        ]
        clients.append(threading.Thread(target=ask_every_model, args=(gateway, stop)))
        for client in clients:
            client.start()
        try:
            time.sleep(MODELS / SHORT_REQUESTS_A_SECOND + 2)
            print("| Phase | Tokens | Median delay, ms | Longest delay, ms | Mean tick, ms | Ticks under 10 ms |")
            print("|---|---|---|---|---|---|")
            steady = measure(gateway, "No reload", delays, 0)
            reloading = measure(gateway, f"{RELOADS} reloads", delays, RELOADS)
            print(f"The longest delay under reloads is {reloading / steady:.1f} times that without.")
        finally:
            stop.set()
        # The short requests end before their workers do.
        time.sleep(200 * scripted.STEP_SECONDS + 1)


if __name__ == "__main__":
    main()
