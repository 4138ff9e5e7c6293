"""Measures how one machine is shared: what tokens cost alone and in a crowd, how much of a saturated
machine is billed as used, and how soon an interactive request starts under a background flood.

    python loadtest/sharing.py target/release/aloft

It starts a gateway of its own on loopback, and takes about a minute.
"""

import json
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from gateway import Gateway, serving

REGISTRY = """
[models.m]
source = "HuggingFaceTB/SmolLM2-360M-Instruct"
[pools.local]
hourly_usd = 1
[workloads.app]
[workloads.flood]
priority = "background"
"""
FLOOD_CLIENTS = 96
PROBES = 15


class Traffic:
    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.keys = {workload: gateway.command("keys", "create", workload).strip() for workload in ["app", "flood"]}

    def cost(self, workload: str, prompt_tokens: int, new_tokens: int) -> float:
        prompt = [random.randrange(100, 30_000) for _ in range(prompt_tokens)]
        body = {"model": "m", "prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}
        return float(self.gateway.post("/v1/completions", body, self.keys[workload])["usage"]["cost"])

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
    traffic = Traffic(gateway)
    with ThreadPoolExecutor(16) as clients:
        long, short = clients.map(lambda tokens: traffic.cost("app", tokens, 16), [1000, 10])
        print(f"together, a 1,000-token prompt costs {long / short:.0f} times a 10-token one")
        alone = traffic.cost("app", 16, 64)
        crowded = statistics.mean(clients.map(lambda _: traffic.cost("app", 16, 64), range(16)))
        print(f"a token costs {alone / crowded:.1f} times as much at 1 client as at 16")

        started = datetime.now(UTC).isoformat()
        list(clients.map(lambda _: traffic.cost("app", 64, 32), range(96)))
        report = json.loads(gateway.command("cost", "--json", "--since", started))
        print(f"a saturated worker is {report['utilization']:.1%} used")

    idle = {tokens: traffic.first_token_ms(tokens) for tokens in [16, 128]}
    traffic.start_flood()
    for tokens, times in idle.items():
        flooded = traffic.first_token_ms(tokens)
        calm, busy = statistics.median(times), statistics.median(flooded)
        print(f"first token of a {tokens}-token prompt: {calm:.0f} ms idle, {busy:.0f} ms flooded", end=" ")
        print(f"({busy / calm:.2f} times; the slowest, {max(flooded) / calm:.2f})")


if __name__ == "__main__":
    with serving(REGISTRY, __doc__) as running:
        measure(running)
