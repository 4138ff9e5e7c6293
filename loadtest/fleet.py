"""Checks the simulator against a real fleet of `process` workers that grows and shrinks, and prints a table.

    python loadtest/fleet.py target/release/aloft

It sweeps one worker for a profile, and then both runs and simulates a curve that needs a second worker for a while.
It takes about 7 minutes.
"""

import json
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gateway import Gateway, serving

CHAT = Path(__file__).with_name("chat.toml")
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

        registry = gateway.folder / "models.toml"
        registry.write_text(registry.read_text().replace("max_machines = 1", "max_machines = 2"))
        # The sweep's last trial must have left the forecast.
        time.sleep(60)
        gateway.command("reload")
        since = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        billed = -report(gateway, "cost")["total"]["billed_usd"]
        measured = report(gateway, "loadtest", "scenario.toml", *server)
        billed += report(gateway, "cost")["total"]["billed_usd"]
        decisions = report(gateway, "status")["decisions"]
        launches = sum(decision["action"] == "launch" and decision["at"] > since for decision in decisions)

        run = report(gateway, "simulate", "scenario.toml", "--profile", "profile.toml", "--policy", "aloft")[
            "policies"
        ]["aloft"]
        simulated, real = (
            figures(run["traffic"], run["billed_usd"], run["launches"]),
            figures(measured, billed, launches),
        )
        print("| figure | simulated | measured | difference |")
        for key, value in simulated.items():
            print(
                f"| {key} | {value:.4g} | {real[key]:.4g} | {value / real[key] - 1:+.0%} |"
                if real[key]
                else f"| {key} | {value} | 0 | |"
            )


if __name__ == "__main__":
    main()
