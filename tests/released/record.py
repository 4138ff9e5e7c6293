"""Writes recorded/ and stored/ from the released binary. See `run`."""

import sys

import stored
from facts import Facts
from harness import HERE
from interface import PARTS, observe

# What one run shows and another does not is a matter of timing, and no promise.
RUNS = 3

for part in sys.argv[1:] or [*PARTS, "sqlite", "postgres", "profile"]:
    if part in PARTS:
        runs = [observe(part) for _ in range(RUNS)]
        steady = Facts(runs[0].intersection(*runs))
        (HERE / "recorded" / f"{part}.txt").write_text(steady.text())
        print(f"{part}: {len(steady)} facts. Left out as unsteady:\n{Facts(set().union(*runs) - steady).text()}")
    elif part == "profile":
        stored.record_profile()
    else:
        assert part in ("sqlite", "postgres"), f"there is no part `{part}`"
        stored.record(part)
