"""A gateway on loopback, for the benchmarks that start their own."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

WAIT_LIMIT_SECONDS = 900


class Gateway:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder = binary, folder
        self.address, self.pid = "", 0

    def command(self, *arguments: str) -> str:
        return subprocess.run(
            [self.binary, *arguments], cwd=self.folder, capture_output=True, check=True
        ).stdout.decode()

    def peak_mib(self) -> float:
        return self.memory_mib("VmHWM")

    def memory_mib(self, field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024

    def cpu_seconds(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def post(self, path: str, body: dict[str, Any], key: str = "unused") -> Any:
        return self.send("POST", path, json.dumps(body), {"Authorization": f"Bearer {key}"})

    def send(self, method: str, path: str, body: str | None = None, headers: dict[str, str] | None = None) -> Any:
        with closing(HTTPConnection(self.address, timeout=WAIT_LIMIT_SECONDS)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            if response.status != 200:
                raise OSError(response.read().decode())
            return json.load(response)


@contextmanager
def serving(registry: str, usage: str | None) -> Iterator[Gateway]:
    """Runs the binary that the command line names, or exits with `usage`.

    Speculation is off, since made-up prompts get answers that repeat themselves, and those would flatter it.
    """
    if len(sys.argv) != 2:
        sys.exit(usage)
    with tempfile.TemporaryDirectory() as folder:
        gateway = Gateway(Path(sys.argv[1]).resolve(), Path(folder))
        registry = re.sub("^source =", 'speculation = "off"\nsource =', registry, flags=re.MULTILINE)
        (gateway.folder / "models.toml").write_text(registry)
        log = gateway.folder / "log"
        with log.open("w") as stderr:
            server = subprocess.Popen([gateway.binary, "serve", "--listen", "0"], cwd=folder, stderr=stderr)
        try:
            deadline = time.monotonic() + WAIT_LIMIT_SECONDS
            while '"message":"ready"' not in log.read_text():
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            gateway.address = (gateway.folder / ".aloft/gateway.lock").read_text().removeprefix("http://")
            gateway.pid = server.pid
            yield gateway
        finally:
            server.kill()
            server.wait()
