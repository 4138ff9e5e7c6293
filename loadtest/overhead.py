"""Measures what the gateway adds in front of an upstream with a fixed reply, with a key and the ledger on.

    python loadtest/overhead.py target/release/aloft

It needs nginx and wrk. If `sglang-router` is on the PATH, it takes turns with that. All of them are started on
loopback, and it takes about three minutes.
"""

import json
import re
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gateway import serving

CONNECTIONS, SECONDS, ROUNDS = 32, 4, 3
REPLY = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 1,
    "model": "m",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello there."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12},
}
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off; keepalive_requests 1000000000; default_type application/json; client_body_temp_path .;
    server { listen 127.0.0.1:%d; location / { return 200 '%s'; } }
}
"""
REGISTRY = """
[models.m]
upstream = "http://127.0.0.1:%d/v1"
input_usd_per_million = 1
output_usd_per_million = 1
"""
SCRIPT = """
wrk.method, wrk.body = "POST", '%s'
wrk.headers["Content-Type"], wrk.headers["Authorization"] = "application/json", "Bearer %s"
function done(summary, latency)
    local errors = summary.errors.status + summary.errors.connect + summary.errors.read + summary.errors.timeout
    print("figures", summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99), errors)
end
"""


@dataclass(frozen=True)
class Target:
    address: str
    key: str = "unused"
    temperature: int = 1

    def load(self, folder: Path, connections: int, rate: float | None = None) -> list[float]:
        """Requests a second, and the median and 99th percentile in milliseconds."""
        body = {"model": "m", "messages": [{"role": "user", "content": "Say hello."}], "temperature": self.temperature}
        pause = f"function delay() return math.random() * {2e3 * connections / rate} end" if rate else ""
        (folder / "script.lua").write_text(SCRIPT % (json.dumps(body), self.key) + pause)
        url = f"http://{self.address}/v1/chat/completions"
        command = ["wrk", "-t1", f"-c{connections}", f"-d{SECONDS}s", "-s", "script.lua", url]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
        per_second, median, slow, errors = map(float, re.findall("figures(.*)", output)[0].split())
        if errors:
            raise SystemExit(output)
        return [per_second, median / 1e3, slow / 1e3]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(command: list[str], folder: Path, port: int) -> Iterator[None]:
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    try:
        for _ in range(300):
            time.sleep(0.1)
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
        time.sleep(2)
        yield
    finally:
        process.kill()
        process.wait()


def medians(targets: dict[str, Target], folder: Path, connections: int, rate: float | None) -> dict[str, list[float]]:
    rounds = [{name: each.load(folder, connections, rate) for name, each in targets.items()} for _ in range(ROUNDS)]
    return {name: [statistics.median(run[name][at] for run in rounds) for at in range(3)] for name in targets}


def main() -> None:
    upstream, router = free_port(), free_port()
    with serving(REGISTRY % upstream, __doc__) as gateway, ExitStack() as stack:
        folder, key = gateway.folder, gateway.command("keys", "create", "default").strip()
        (folder / "nginx.conf").write_text(NGINX % (upstream, json.dumps(REPLY)))
        stack.enter_context(running(["nginx", "-p", str(folder), "-c", "nginx.conf"], folder, upstream))
        targets = {
            "no gateway": Target(f"127.0.0.1:{upstream}"),
            "aloft": Target(gateway.address, key),
            "aloft, cache hits": Target(gateway.address, key, temperature=0),
        }
        if shutil.which("sglang-router"):
            where = ["--host", "127.0.0.1", "--port", str(router), "--worker-urls", f"http://127.0.0.1:{upstream}"]
            quiet = ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()), "--log-level", "warn"]
            command = ["sglang-router", "launch", "--policy", "round_robin", *where, *quiet]
            stack.enter_context(running(command, folder, router))
            targets["sglang-router"] = Target(f"127.0.0.1:{router}")

        full = medians(targets, folder, CONNECTIONS, None)
        alone = medians(targets, folder, 1, None)
        half = medians(targets, folder, 4 * CONNECTIONS, full.get("sglang-router", full["aloft"])[0] / 2)
    print("| | requests/s | median ms, alone | requests/s, half load | median ms | p99 ms |\n" + "|---" * 6 + "|")
    for name in targets:
        rate, median, slow = half[name]
        print(f"| {name} | {full[name][0]:,.0f} | {alone[name][1]:.2f} | {rate:,.0f} | {median:.2f} | {slow:.2f} |")


if __name__ == "__main__":
    main()
