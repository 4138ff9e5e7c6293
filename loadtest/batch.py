"""Measures a machine while it runs a 2,000-line batch: how much of it is used, and how soon an interactive
request starts beside the batch.

    python loadtest/batch.py target/release/aloft

It starts a gateway of its own on loopback, and takes a few minutes.
"""

import json
import random
import statistics
import time
from datetime import UTC, datetime
from typing import Any

from gateway import WAIT_LIMIT_SECONDS, Gateway, serving

REGISTRY = """
[models.m]
source = "HuggingFaceTB/SmolLM2-135M-Instruct"
[pools.local]
hourly_usd = 1
"""
COMPLETIONS = "/v1/completions"
LINES = 2_000
PROBE_TOKENS = [16, 128]
IDLE_PROBES = 20


def request(prompt_tokens: int, new_tokens: int) -> dict[str, Any]:
    prompt = [random.randrange(100, 30_000) for _ in range(prompt_tokens)]
    return {"model": "m", "prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}


def probe(gateway: Gateway, pause_seconds: float, times: dict[int, list[float]]) -> None:
    """Adds the time to a whole answer of one token, for each length of prompt."""
    for tokens in PROBE_TOKENS:
        time.sleep(random.uniform(0.5, 1.5) * pause_seconds)
        started = time.monotonic()
        gateway.post(COMPLETIONS, request(tokens, 1))
        times.setdefault(tokens, []).append((time.monotonic() - started) * 1e3)


def start_batch(gateway: Gateway) -> str:
    bodies = (request(random.randint(16, 48), random.randint(8, 24)) for _ in range(LINES))
    lines = (
        {"custom_id": str(id), "method": "POST", "url": COMPLETIONS, "body": body} for id, body in enumerate(bodies)
    )
    parts = {"purpose": "batch", "file": "\n".join(map(json.dumps, lines))}
    form = "".join(
        f'--edge\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{parts[name]}\r\n' for name in parts
    )
    file = gateway.send("POST", "/v1/files", form + "--edge--", {"Content-Type": "multipart/form-data; boundary=edge"})
    order = {"input_file_id": file["id"], "endpoint": COMPLETIONS, "completion_window": f"{WAIT_LIMIT_SECONDS}s"}
    return f"/v1/batches/{gateway.post('/v1/batches', order)['id']}"


def measure(gateway: Gateway) -> None:
    idle: dict[int, list[float]] = {}
    busy: dict[int, list[float]] = {}
    for _ in range(IDLE_PROBES):
        probe(gateway, 0.2, idle)

    started, path = datetime.now(UTC), start_batch(gateway)
    while (batch := gateway.send("GET", path))["status"] in ["validating", "in_progress", "finalizing"]:
        probe(gateway, 2, busy)
    if batch["request_counts"]["completed"] != LINES:
        raise OSError(f"the batch did not finish: {batch}")
    ended = datetime.fromtimestamp(batch["completed_at"] + 1, UTC)
    report = json.loads(gateway.command("cost", "--json", "--since", started.isoformat(), "--until", ended.isoformat()))
    print(f"in {(ended - started).total_seconds():.0f} s the machine was {report['utilization']:.1%} used,", end=" ")
    print(f"{batch['usage']['cost'] / report['billed_usd']:.1%} by the batch")
    for tokens in PROBE_TOKENS:
        calm, beside = statistics.median(idle[tokens]), statistics.median(busy[tokens])
        print(f"first token of a {tokens}-token prompt: {calm:.0f} ms idle, {beside:.0f} ms beside the batch", end=" ")
        print(f"({beside / calm:.2f} times; the slowest of {len(busy[tokens])}, {max(busy[tokens]) / calm:.2f})")


if __name__ == "__main__":
    with serving(REGISTRY, __doc__) as running:
        measure(running)
