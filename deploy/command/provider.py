#!/usr/bin/env python3
"""A whole `command` provider, to copy and change. Its machines are processes, so it runs anywhere.

    provider.py launch | list | terminate      # one line of JSON on stdin, JSON on stdout

For a real cloud, replace the three functions under "The cloud" with calls to its API, and keep the rest.
Set ALOFT_BINARY if `aloft` is not on the PATH.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, TypedDict

STATE = Path("machines")


class Machine(TypedDict):
    instance: str
    # The three tags that aloft knows its own machines by.
    deployment: str
    pool: str
    machine: str


class NoCapacity(Exception):
    """The cloud has said for certain that it made no machine."""


# The cloud. Each machine is a file of tags that its process keeps locked, so it is listed only while it runs.


def create(tags: dict[str, str], command: list[str], environment: dict[str, str]) -> str:
    """Tag the machine in the call that creates it, and pass tags["machine"] as that call's idempotency token."""
    with (STATE / f"{tags['machine']}.json").open("w+") as record, (STATE / "workers.log").open("a") as log:
        fcntl.flock(record, fcntl.LOCK_EX)
        try:
            worker = subprocess.Popen(
                command, env=os.environ | environment, stdin=record, stdout=log, stderr=log, start_new_session=True
            )
        except BlockingIOError as error:
            raise NoCapacity("this machine can start no more processes") from error
        json.dump({"instance": str(worker.pid), **tags}, record)
        return str(worker.pid)


def running() -> list[Machine]:
    """Include every machine that may cost money, those that are starting or stopping too."""
    machines: list[Machine] = []
    for path in STATE.glob("*.json"):
        with path.open() as record:
            try:
                fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                machines.append(json.load(record))
    return machines


def destroy(instance: str) -> None:
    os.kill(int(instance), signal.SIGKILL)


# What aloft asks for.


def launch(order: dict[str, Any]) -> dict[str, Any]:
    # After a crash aloft may ask again for the same machine.
    for machine in running():
        if machine["machine"] == order["machine"]:
            return {"instance": machine["instance"]}
    tags = {name: order[name] for name in ("deployment", "pool", "machine")}
    # On a real machine add "--shutdown", "poweroff", and have the cloud delete a machine that powers off.
    command = [os.environ.get("ALOFT_BINARY", "aloft"), *order["worker_arguments"]]
    try:
        return {"instance": create(tags, command, {"ALOFT_JOIN_TOKEN": order["join_token"]})}
    except NoCapacity as reason:
        return {"refused": str(reason)}


def list_machines(_: dict[str, Any]) -> dict[str, Any]:
    return {"machines": running()}


def terminate(order: dict[str, Any]) -> dict[str, Any]:
    # One that is already gone is no error.
    if any(machine["instance"] == order["instance"] for machine in running()):
        destroy(order["instance"])
    return {}


def main() -> None:
    calls = {"launch": launch, "list": list_machines, "terminate": terminate}
    if len(sys.argv) != 2 or sys.argv[1] not in calls:
        sys.exit(__doc__)
    STATE.mkdir(exist_ok=True)
    # Calls can come at the same time.
    with (STATE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        json.dump(calls[sys.argv[1]](json.load(sys.stdin)), sys.stdout)


if __name__ == "__main__":
    main()
