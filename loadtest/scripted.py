"""Workers that speak the worker protocol over loopback and run no model, and a client that times their tokens."""

import asyncio
import json
import multiprocessing
import resource
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any

import ormsgpack
from gateway import WAIT_LIMIT_SECONDS, Gateway
from websockets.asyncio.client import ClientConnection, connect

WORKER_MEMORY = 700 << 20
STEP_SECONDS = 0.05
# A token's logprob carries the time at which its worker sent it, in seconds within this period.
CLOCK_PERIOD_MS = 100_000


def pool(workers: int) -> str:
    return f'[pools.scripted]\nprovider = "manual"\nmax_machines = {workers}\nmemory = "{WORKER_MEMORY} B"\n'


def clock_ms() -> float:
    return time.monotonic() * 1e3 % CLOCK_PERIOD_MS


def duration(seconds: float) -> dict[str, int]:
    return {"secs": int(seconds), "nanos": int(seconds % 1 * 1e9)}


def allow_more_files() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


class Worker:
    def __init__(self, socket: ClientConnection) -> None:
        self.socket = socket
        self.running: dict[int, dict[str, Any]] = {}
        self.has_work = asyncio.Event()

    async def obey(self) -> None:
        speed = {"per_input_token": duration(STEP_SECONDS / 50), "per_output_token": duration(STEP_SECONDS)}
        while (command := ormsgpack.unpackb(await self.socket.recv(decode=False))) != "Shutdown":
            for replica in command.get("SetReplicas", []):
                await self.send({"Loaded": {"model": replica["model"], "speed": speed}})
            for sequence in command.get("Start", []):
                self.running[sequence["id"]] = sequence
                self.has_work.set()
                await self.send({"Report": [[sequence["id"], {"Started": {"cached_tokens": 0}}]]})
            if self.running.pop(command.get("Cancel"), None):
                await self.send({"Report": [[command["Cancel"], {"Ended": "Cancelled"}]]})

    async def take_steps(self) -> None:
        while await self.has_work.wait():
            await asyncio.sleep(STEP_SECONDS)
            share = STEP_SECONDS / max(len(self.running), 1)
            updates = [[number, update] for number in list(self.running) for update in self.advance(number, share)]
            if not self.running:
                self.has_work.clear()
            await self.send({"Report": updates})

    def advance(self, number: int, seconds: float) -> Iterator[dict[str, Any]]:
        sequence = self.running[number]
        score = None if sequence["logprobs"] is None else {"logprob": -clock_ms() / 1e3, "top": []}
        yield {"Token": {"id": 100, "score": score}}
        prefill_tokens = len(sequence.pop("prompt", []))
        yield {"Used": {"input": duration(0), "output": duration(seconds), "prefill_tokens": prefill_tokens}}
        sequence["generated"].append(100)
        if len(sequence["generated"]) >= sequence["max_tokens"]:
            del self.running[number]
            yield {"Ended": {"Finished": "Length"}}

    async def send(self, message: dict[str, Any]) -> None:
        await self.socket.send(ormsgpack.packb(message))


async def join(address: str, token: str, number: int) -> None:
    headers = {"Authorization": f"Bearer {token}", "x-aloft-protocol": "7", "x-aloft-pool": "scripted"}
    headers |= {"x-aloft-instance": str(number), "x-aloft-process": str(number)}
    hello = {"device": "scripted", "devices": 1, "memory_bytes": WORKER_MEMORY, "threads": 1, "kernels": "Portable"}
    hello |= {"arithmetic": 1, "capabilities": ["generate", "logprobs"]}
    await asyncio.sleep(number / 200)
    url = f"ws://{address}/fleet/link"
    async with connect(url, additional_headers=headers, ping_interval=None, proxy=None) as socket:
        await socket.recv()
        worker = Worker(socket)
        await worker.send(hello)
        await asyncio.gather(worker.obey(), worker.take_steps())


def run_workers(address: str, token: str, count: int) -> None:
    async def run_all() -> None:
        await asyncio.gather(*(join(address, token, number) for number in range(count)))

    allow_more_files()
    asyncio.run(run_all())


@contextmanager
def workers(gateway: Gateway, count: int) -> Iterator[None]:
    """Runs them in a process of their own, and waits until all have joined."""
    token = json.loads(gateway.command("keys", "create", "--pool", "scripted", "--json"))["key"]
    process = multiprocessing.Process(target=run_workers, args=(gateway.address, token, count), daemon=True)
    process.start()
    try:
        while len(json.loads(gateway.command("status", "--json"))["workers"]) < count:
            assert process.is_alive(), "the scripted workers have stopped"
            time.sleep(1)
        yield
    finally:
        process.kill()


def time_tokens(gateway: Gateway, model: str, delays: list[float], stop: threading.Event) -> None:
    """Adds to `delays` the milliseconds that each token of one stream takes from its worker to its client."""
    request = {"model": model, "prompt": [100], "max_tokens": 8_000, "logprobs": 0, "stream": True}
    with closing(HTTPConnection(gateway.address, timeout=WAIT_LIMIT_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(request))
        for line in connection.getresponse():
            if stop.is_set():
                return
            if line.startswith(b"data:"):
                arrived_ms = clock_ms()
                sent_ms = -json.loads(line[5:])["choices"][0]["logprobs"]["token_logprobs"][0] * 1e3
                delays.append((arrived_ms - sent_ms) % CLOCK_PERIOD_MS)
