"""Measures how long a reload delays tokens, and how long a plan takes, with 200 models on 1,000 workers.

    pip install ormsgpack websockets
    python loadtest/reload.py target/release/aloft

The gateway is real. Its workers are scripted: they speak the worker protocol over loopback, and run no model. It takes
about two minutes.
"""

import asyncio
import json
import multiprocessing
import re
import resource
import statistics
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from itertools import cycle
from typing import Any

import ormsgpack
from gateway import WAIT_LIMIT_SECONDS, Gateway, serving
from websockets.asyncio.client import ClientConnection, connect

WORKERS, MODELS, ADDED_MODELS = 1_000, 200, 40
WORKER_MEMORY = 700 << 20
STREAMS, STEP_SECONDS = 20, 0.05
# Short requests, to every model in turn, so that the plan has to place them all.
SHORT_REQUESTS_A_SECOND = 20
PHASE_SECONDS, RELOADS = 10, 4
# A token's logprob carries the time at which its worker sent it, in seconds within this period.
CLOCK_PERIOD_MS = 100_000


def registry(models: int) -> str:
    text = f'[cache]\nsize = 0\n[pools.scripted]\nprovider = "manual"\nmax_machines = {WORKERS}\nmemory = "700 MiB"\n'
    model = 'source = "HuggingFaceTB/SmolLM2-135M-Instruct"\nmin_replicas = 0\n'
    return text + "".join(f"[models.m{number}]\n{model}" for number in range(models))


def clock_ms() -> float:
    return time.monotonic() * 1e3 % CLOCK_PERIOD_MS


def duration(seconds: float) -> dict[str, int]:
    return {"secs": int(seconds), "nanos": int(seconds % 1 * 1e9)}


async def generate(socket: ClientConnection, sequence: dict[str, Any], cancelled: set[int]) -> None:
    async def report(*updates: dict[str, Any]) -> None:
        await socket.send(ormsgpack.packb({"Report": [[sequence["id"], update] for update in updates]}))

    await report({"Started": {"cached_tokens": 0}})
    prefill_tokens = len(sequence["prompt"])
    for _ in range(sequence["max_tokens"] - len(sequence["generated"])):
        await asyncio.sleep(STEP_SECONDS)
        if sequence["id"] in cancelled:
            return await report({"Ended": "Cancelled"})
        used = {"input": duration(0), "output": duration(STEP_SECONDS), "prefill_tokens": prefill_tokens}
        await report({"Token": {"id": 100, "score": {"logprob": -clock_ms() / 1e3, "top": []}}}, {"Used": used})
        prefill_tokens = 0
    await report({"Ended": {"Finished": "Length"}})


async def work(address: str, token: str, number: int) -> None:
    headers = {"Authorization": f"Bearer {token}", "x-aloft-protocol": "7", "x-aloft-pool": "scripted"}
    headers |= {"x-aloft-instance": str(number), "x-aloft-process": str(number)}
    hello = {"device": "scripted", "devices": 1, "memory_bytes": WORKER_MEMORY, "threads": 1, "kernels": "Portable"}
    hello |= {"arithmetic": 1, "capabilities": ["generate", "logprobs"]}
    speed = {"per_input_token": duration(STEP_SECONDS / 50), "per_output_token": duration(STEP_SECONDS)}
    cancelled: set[int] = set()
    await asyncio.sleep(number / 200)
    url = f"ws://{address}/fleet/link"
    async with connect(url, additional_headers=headers, ping_interval=None, proxy=None) as socket:
        await socket.recv()
        await socket.send(ormsgpack.packb(hello))
        async with asyncio.TaskGroup() as tasks:
            while (command := ormsgpack.unpackb(await socket.recv(decode=False))) != "Shutdown":
                for replica in command.get("SetReplicas", []):
                    await socket.send(ormsgpack.packb({"Loaded": {"model": replica["model"], "speed": speed}}))
                for sequence in command.get("Start", []):
                    tasks.create_task(generate(socket, sequence, cancelled))
                if "Cancel" in command:
                    cancelled.add(command["Cancel"])


def run_workers(address: str, token: str) -> None:
    async def run_all() -> None:
        await asyncio.gather(*(work(address, token, number) for number in range(WORKERS)))

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(run_all())


def stream(gateway: Gateway, model: int, delays: list[float], stop: threading.Event) -> None:
    request = {"model": f"m{model}", "prompt": [100], "max_tokens": 8_000, "logprobs": 0, "stream": True}
    with closing(HTTPConnection(gateway.address, timeout=WAIT_LIMIT_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(request))
        for line in connection.getresponse():
            if stop.is_set():
                return
            if line.startswith(b"data:"):
                arrived_ms = clock_ms()
                sent_ms = -json.loads(line[5:])["choices"][0]["logprobs"]["token_logprobs"][0] * 1e3
                delays.append((arrived_ms - sent_ms) % CLOCK_PERIOD_MS)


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
    with serving(registry(MODELS), __doc__) as gateway:
        token = json.loads(gateway.command("keys", "create", "--pool", "scripted", "--json"))["key"]
        workers = multiprocessing.Process(target=run_workers, args=(gateway.address, token), daemon=True)
        workers.start()
        while len(json.loads(gateway.command("status", "--json"))["workers"]) < WORKERS:
            assert workers.is_alive(), "the scripted workers have stopped"
            time.sleep(1)

        delays: list[float] = []
        stop = threading.Event()
        clients = [threading.Thread(target=stream, args=(gateway, model, delays, stop)) for model in range(STREAMS)]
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
        time.sleep(200 * STEP_SECONDS + 1)
        workers.kill()


if __name__ == "__main__":
    main()
