"""A `command` provider that only keeps books, in its working folder. The tests start its machines' workers."""

import json
import sys
from pathlib import Path
from typing import Any


def answer(program: str, order: dict[str, Any]) -> dict[str, Any]:
    if program == "list":
        return {"machines": [json.loads(path.read_text()) for path in Path().glob("*.machine")]}
    if program == "terminate":
        if Path("stuck").exists():
            sys.exit("it is stuck")
        Path(f"{order['instance']}.machine").unlink(missing_ok=True)
        return {}
    if order["pool"] == "sold-out":
        return {"refused": "there is no capacity"}
    instance = f"i-{order['machine']}"
    tags = {name: order[name] for name in ("deployment", "pool", "machine")}
    Path(instance).write_text(json.dumps({"instance": instance, **tags}))
    Path(instance).rename(f"{instance}.machine")
    return {"instance": instance}


if __name__ == "__main__":
    line = sys.stdin.readline()
    with Path(f"{sys.argv[1]}.calls").open("a") as calls:
        calls.write(line)
    print(json.dumps(answer(sys.argv[1], json.loads(line))))
