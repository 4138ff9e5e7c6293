"""Checks the simulator and the advice against a real fleet of `process` workers, and prints a table.

    python loadtest/fleet.py target/release/aloft

It sweeps one worker for a profile. It then runs a curve that needs a second worker for a while: first on two workers
that are kept running, and again after applying the top advice. That run is also simulated.
It takes about 11 minutes.
"""

import json
import re
import subprocess
import time
import tomllib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gateway import Gateway, serving

CHAT = Path(__file__).with_name("chat.toml")
SECONDS_PER_MONTH = 730 * 3600
IDLE_TIMEOUT = "15s"
# Shares of the highest rate that one worker can serve, for a minute each.
CURVE = [0.3, 1.1, 1.1, 0.3]
# A dollar a second, so that a bill counts machine seconds.
POOL = f'hourly_usd = 3600\nmin_machines = 1\nidle_timeout = "{IDLE_TIMEOUT}"\n'
REGISTRY = f"""
[models.chat]
source = "HuggingFaceTB/SmolLM2-135M-Instruct"

[cache]
size = 0

[pools.rented]
provider = "process"
threads = 1
memory = "1 GiB"
{POOL}max_machines = 1
"""


def report(gateway: Gateway, *arguments: str) -> Any:
    """A run that misses its SLO exits 1, and still reports."""
    done = subprocess.run([gateway.binary, *arguments, "--json"], cwd=gateway.folder, capture_output=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr.decode())
    return json.loads(done.stdout)


def figures(traffic: Any, machine_seconds: float, launches: int) -> dict[str, float]:
    medians = {f"median {key}": traffic[key]["p50"] for key in ["first_token_ms", "per_token_ms", "latency_ms"]}
    return {
        "machine seconds": machine_seconds,
        "launches": launches,
        "within the SLO": traffic["slo_attainment"],
        **medians,
    }


def run_scenario(gateway: Gateway) -> dict[str, float]:
    since = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    traffic = report(gateway, "loadtest", "scenario.toml", "--url", f"http://{gateway.address}")
    billed = report(gateway, "cost", "--since", since)["billed_usd"]
    decisions = report(gateway, "status")["decisions"]
    return figures(traffic, billed, sum(own["action"] == "launch" and own["at"] > since for own in decisions))


def set_pool(gateway: Gateway, values: dict[str, Any]) -> None:
    registry = gateway.folder / "models.toml"
    text = registry.read_text()
    for key, value in values.items():
        text = re.sub(f"^{key} = .*", f"{key} = {json.dumps(value)}", text, flags=re.MULTILINE)
    registry.write_text(text)
    gateway.command("reload")


def main() -> None:
    with serving(REGISTRY, __doc__) as gateway:
        while not (pool := report(gateway, "status")["pools"][0])["boot_seconds"]:
            time.sleep(0.5)
        server = ["--url", f"http://{gateway.address}"]
        swept = report(
            gateway, "loadtest", str(CHAT), *server, "--sweep", "--duration", "20s", "--profile", "profile.toml"
        )
        traffic = CHAT.read_text().replace('duration = "1min"', "")
        traffic = traffic.replace(
            "rate = 0.5", f'rate = {swept["sweep"]["max_rate"]}\ncurve = {CURVE}\ncurve_step = "1min"'
        )
        offer = f'[pools.rented]\n{POOL}max_machines = 2\nboot = "{pool["boot_seconds"]}s"\n'
        (gateway.folder / "scenario.toml").write_text(f"{traffic}\n{offer}")

        set_pool(gateway, {"min_machines": 2, "max_machines": 2})
        time.sleep(10)
        started = time.monotonic()
        before, seconds = run_scenario(gateway), time.monotonic() - started
        item = report(gateway, "advise", "--last", f"{seconds:.0f}s")["advice"][0]
        print(f"Applying: {item['summary']}\n{item['edit']}")
        set_pool(gateway, tomllib.loads(item["edit"])["pools"]["rented"])
        while len(report(gateway, "status")["workers"]) > 1:
            time.sleep(1)
        real = run_scenario(gateway)
        real["machine seconds saved"] = before["machine seconds"] - real["machine seconds"]

        runs = report(gateway, "simulate", "scenario.toml", "--profile", "profile.toml", "--policy", "aloft")
        run = runs["policies"]["aloft"]
        simulated = figures(run["traffic"], run["billed_usd"], run["launches"])
        simulated["machine seconds saved"] = item["monthly_saving_usd"] * seconds / SECONDS_PER_MONTH
        print("| figure | simulated | measured | difference |")
        for key, value in simulated.items():
            print(
                f"| {key} | {value:.4g} | {real[key]:.4g} | {value / real[key] - 1:+.0%} |"
                if real[key]
                else f"| {key} | {value} | 0 | |"
            )


if __name__ == "__main__":
    main()
