"""Offers twice what a gateway can answer for 20 minutes, from rude clients too, and watches its memory and open files.

    python loadtest/soak.py target/release/aloft

It fails if either grows, or if any request ends in an error that is not a 429. Everything is on loopback.
"""

import asyncio
import json
import os
import random
import socket
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress

from gateway import Gateway, serving

MINUTES = float(os.environ.get("SOAK_MINUTES", "20"))
SEATS, CALIBRATION_SECONDS, ANSWER_LIMIT_SECONDS = 16, 30, 180
# The first part is left out of the comparison: the caches fill in it.
WARM_UP_SHARE, ALLOWED_GROWTH = 0.25, 1.10
# The gateway must close an idle connection by itself. The others end with their answers.
CLIENTS = {"streams": 45, "waits": 25, "hangs up": 20, "reads slowly": 10}
IDLE_CONNECTIONS_PER_SECOND = 2
WORDS = ["river", "stone", "cloud", "market", "winter", "engine", "garden", "letter", "orange", "window"]
REGISTRY = f"""
[cache]
size = "1 MiB"
[models.m]
source = "HuggingFaceTB/SmolLM2-135M-Instruct"
context = 1024
kv_cache = "64 MiB"
batch_sequences = {SEATS}
max_queue = {2 * SEATS}
[pools.local]
hourly_usd = 0.10
threads = 1
"""


class Soak:
    def __init__(self, gateway: Gateway) -> None:
        self.gateway, self.key = gateway, gateway.command("keys", "create", "default").strip()
        self.random = random.Random(1)
        self.outcomes: Counter[str] = Counter()

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        host, port = self.gateway.address.split(":")
        connection = socket.socket()
        # So that a slow reader really does hold the gateway's writes back.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((host, int(port)))
        return await asyncio.open_connection(sock=connection, limit=256)

    async def ask(self, manner: str) -> None:
        content = " ".join(self.random.choices(WORDS, k=self.random.randint(5, 60)))
        request = {"model": "m", "messages": [{"role": "user", "content": content}], "stream": manner != "waits"}
        body = json.dumps(request | {"max_tokens": self.random.randint(8, 48), "temperature": 0, "ignore_eos": True})
        head = (
            f"host: localhost\r\nauthorization: Bearer {self.key}\r\nconnection: close\r\ncontent-length: {len(body)}"
        )
        reader, writer = await self.connect()
        writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        reply, is_cut = b"", True
        with suppress(TimeoutError):
            async with asyncio.timeout(self.random.uniform(0, 5) if manner == "hangs up" else ANSWER_LIMIT_SECONDS):
                while piece := await reader.read(256):
                    reply += piece
                    await asyncio.sleep(0.5 if manner == "reads slowly" else 0)
                is_cut = False
        writer.transport.abort()
        status = reply[9:12].decode()
        if is_cut:
            self.outcomes["hung up" if manner == "hangs up" else "timed out"] += 1
        elif status == "200" and (b'"error"' in reply or (b'"usage"' if manner == "waits" else b"[DONE]") not in reply):
            self.outcomes["broken answer"] += 1
        else:
            self.outcomes[status or "no reply"] += 1

    async def idle(self) -> None:
        reader, writer = await self.connect()
        writer.write(self.random.choice([b"", b"POST /v1/chat/comp"]))
        try:
            await asyncio.wait_for(reader.read(), ANSWER_LIMIT_SECONDS)
            self.outcomes["idle and closed"] += 1
        except TimeoutError:
            self.outcomes["idle and left open"] += 1
        writer.close()

    async def capacity(self) -> float:
        started = time.monotonic()

        async def keep_asking() -> None:
            while time.monotonic() < started + CALIBRATION_SECONDS:
                await self.ask("streams")

        await asyncio.gather(*(keep_asking() for _ in range(2 * SEATS)))
        return self.outcomes.pop("200") / (time.monotonic() - started)

    async def run(self, rate: float) -> list[tuple[float, int]]:
        """Returns the resident MiB and the open files, each second."""
        samples, started, due = [], time.monotonic(), 0.0
        async with asyncio.TaskGroup() as clients:
            for second in range(int(MINUTES * 60)):
                for _ in range(IDLE_CONNECTIONS_PER_SECOND):
                    clients.create_task(self.idle())
                while due < second + 1:
                    await asyncio.sleep(started + due - time.monotonic())
                    clients.create_task(self.ask(self.random.choices(list(CLIENTS), list(CLIENTS.values()))[0]))
                    due += self.random.expovariate(rate)
                await asyncio.sleep(started + second + 1 - time.monotonic())
                samples.append((self.gateway.memory_mib("VmRSS"), self.open_files()))
        return samples

    def open_files(self) -> int:
        return len(os.listdir(f"/proc/{self.gateway.pid}/fd"))


async def main(gateway: Gateway) -> bool:
    soak = Soak(gateway)
    files_before, capacity = soak.open_files(), await soak.capacity()
    print(f"It answers {capacity:.1f} requests a second, and is offered {2 * capacity:.1f} for {MINUTES:g} minutes.")
    samples = (await soak.run(2 * capacity))[int(MINUTES * 60 * WARM_UP_SHARE) :]
    third, is_flat = len(samples) // 3, True
    for index, name in enumerate(["Resident MiB", "Open files"]):
        medians = [statistics.median(sample[index] for sample in samples[part * third :][:third]) for part in range(3)]
        print(f"{name}, in each third after the warm-up: {', '.join(f'{median:.0f}' for median in medians)}")
        is_flat &= medians[-1] <= medians[0] * ALLOWED_GROWTH
    print(f"Open files before and after: {files_before}, {soak.open_files()}. Outcomes: {dict(soak.outcomes)}")
    return is_flat and soak.outcomes.keys() <= {"200", "429", "hung up", "idle and closed"}


if __name__ == "__main__":
    with serving(REGISTRY, __doc__) as served:
        sys.exit(0 if asyncio.run(main(served)) else "The soak failed.")
