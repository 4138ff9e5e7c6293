"""Measures how one machine is shared: what tokens cost alone and in a crowd, how much of a saturated
machine is billed as used, and how soon an interactive request starts under a background flood.

    python loadtest/sharing.py target/release/aloft

It starts a gateway of its own on loopback, and takes about a minute.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path

REGISTRY = """
[models.m]
source = "HuggingFaceTB/SmolLM2-360M-Instruct"
[pools.local]
hourly_usd = 1
[workloads.app]
[workloads.flood]
priority = "background"
"""
WAIT_LIMIT_SECONDS = 900
FLOOD_CLIENTS = 96
PROBES = 15


class Gateway:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder = binary, folder
        (folder / "models.toml").write_text(REGISTRY)
        self.keys = {workload: self.command("keys", "create", workload).strip() for workload in ["app", "flood"]}
        self.address = ""

    def command(self, *arguments: str) -> str:
        return subprocess.run(
            [self.binary, *arguments], cwd=self.folder, capture_output=True, check=True
        ).stdout.decode()

    @contextmanager
    def running(self) -> Iterator[None]:
        log = self.folder / "log"
        with log.open("w") as stderr:
            server = subprocess.Popen([self.binary, "serve", "--listen", "0"], cwd=self.folder, stderr=stderr)
        try:
            deadline = time.monotonic() + WAIT_LIMIT_SECONDS
            while '"ready"' not in log.read_text():
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            self.address = (self.folder / ".aloft/gateway.lock").read_text().removeprefix("http://")
            yield
        finally:
            server.kill()

    def cost(self, workload: str, prompt_tokens: int, new_tokens: int) -> float:
        prompt = [random.randrange(100, 30_000) for _ in range(prompt_tokens)]
        body = json.dumps({"model": "m", "prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True})
        with closing(HTTPConnection(self.address, timeout=WAIT_LIMIT_SECONDS)) as connection:
            connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {self.keys[workload]}"})
            return float(json.load(connection.getresponse())["usage"]["cost"])

    def first_token_ms(self, prompt_tokens: int) -> list[float]:
        """The time to a whole answer of one token, at random moments."""
        times = []
        for _ in range(PROBES):
            time.sleep(random.uniform(0.2, 0.5))
            started = time.monotonic()
            self.cost("app", prompt_tokens, 1)
            times.append((time.monotonic() - started) * 1e3)
        return times

    def start_flood(self) -> None:
        """The flood's clients end when the gateway does."""

        def client() -> None:
            for _ in range(100):
                try:
                    self.cost("flood", 256, 64)
                except OSError:
                    return

        for _ in range(FLOOD_CLIENTS):
            threading.Thread(target=client, daemon=True).start()
        time.sleep(2)


def measure(gateway: Gateway) -> None:
    with ThreadPoolExecutor(16) as clients:
        long, short = clients.map(lambda tokens: gateway.cost("app", tokens, 16), [1000, 10])
        print(f"together, a 1,000-token prompt costs {long / short:.0f} times a 10-token one")
        alone = gateway.cost("app", 16, 64)
        crowded = statistics.mean(clients.map(lambda _: gateway.cost("app", 16, 64), range(16)))
        print(f"a token costs {alone / crowded:.1f} times as much at 1 client as at 16")

        started = datetime.now(UTC).isoformat()
        list(clients.map(lambda _: gateway.cost("app", 64, 32), range(96)))
        report = json.loads(gateway.command("cost", "--json", "--since", started))
        print(f"a saturated worker is {report['utilization']:.1%} used")

    idle = {tokens: gateway.first_token_ms(tokens) for tokens in [16, 128]}
    gateway.start_flood()
    for tokens, times in idle.items():
        flooded = gateway.first_token_ms(tokens)
        calm, busy = statistics.median(times), statistics.median(flooded)
        print(f"first token of a {tokens}-token prompt: {calm:.0f} ms idle, {busy:.0f} ms flooded", end=" ")
        print(f"({busy / calm:.2f} times; the slowest, {max(flooded) / calm:.2f})")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        gateway = Gateway(Path(sys.argv[1]).resolve(), Path(folder))
        with gateway.running():
            measure(gateway)


if __name__ == "__main__":
    main()
