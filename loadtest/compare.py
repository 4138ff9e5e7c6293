"""Times workloads on OpenAI-compatible servers with `aloft loadtest`, in turns, and prints a table.

    python loadtest/compare.py aloft=http://127.0.0.1:8080 vLLM=http://127.0.0.1:8001 --plot speed.svg

Each figure is the median, over the rounds, of tokens a second of wall time as the server's `usage` counts them.
Prompts are new random words every time, and answers are sampled, so no cached answer can help.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from html import escape
from pathlib import Path

COLOURS = ["#2563eb", "#9ca3af", "#d97706", "#059669"]
BAR_WIDTH, BAR_HEIGHT, LABEL_WIDTH = 400, 20, 100
# For each workload, for each server.
Rates = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    input_tokens: int
    output_tokens: int
    shared_prefix: int = 0

    def tokens_per_second(self, aloft: str, url: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            scenario = Path(folder, "scenario.toml")
            scenario.write_text("[traffic]\n" + "".join(f"{key} = {value}\n" for key, value in vars(self).items()))
            limits = ["--duration", "30min", "--timeout", "30min", "--first-token", "30min"]
            command = [aloft, "loadtest", str(scenario), "--url", url, *limits, "--json"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{url}: {json.loads(done.stdout)['first_error'] if done.stdout else done.stderr}")
        counted = "input" if self.output_tokens == 1 else "output"
        return float(json.loads(done.stdout)[f"{counted}_tokens_per_second"])


USUAL = {
    "solo": Workload(concurrency=1, requests=2, input_tokens=32, output_tokens=128),
    "prefill": Workload(concurrency=1, requests=2, input_tokens=1024, output_tokens=1),
    "batch16": Workload(concurrency=16, requests=16, input_tokens=128, output_tokens=128),
    "shared_prefix": Workload(concurrency=16, requests=16, input_tokens=16, output_tokens=32, shared_prefix=1024),
}
WORKLOADS = USUAL | {"decode16": Workload(concurrency=16, requests=16, input_tokens=8, output_tokens=128)}


def table(rates: Rates) -> str:
    rounds = list(rates.values())
    first, *peers = rounds[0]
    rows = [["", *rates], ["---"] * (len(rates) + 1)]
    for name in [first, *peers]:
        runs = (each[name] for each in rounds)
        rows.append([name, *(f"{statistics.median(run):.0f} ({min(run):.0f}–{max(run):.0f})" for run in runs)])
    if peers:
        ratios = (statistics.median(each[first]) / max(statistics.median(each[p]) for p in peers) for each in rounds)
        rows.append(["Over the fastest peer", *(f"{ratio:.2f}×" for ratio in ratios)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(rates: Rates) -> str:
    """Bars, on a scale of its own for each workload."""
    shapes, y = [], 0
    for workload, servers in rates.items():
        y += BAR_HEIGHT + 8
        shapes.append(f'<text x="8" y="{y}" font-weight="bold">{workload}</text>')
        medians = {name: statistics.median(run) for name, run in servers.items()}
        for index, (name, rate) in enumerate(medians.items()):
            y += BAR_HEIGHT
            width, colour = round(BAR_WIDTH * rate / max(medians.values())), COLOURS[index % len(COLOURS)]
            shapes += [
                f'<text x="8" y="{y}">{escape(name)}</text>',
                f'<rect x="{LABEL_WIDTH}" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>',
                f'<text x="{LABEL_WIDTH + width + 6}" y="{y}">{rate:.0f} tokens/s</text>',
            ]
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + 120}" height="{y + BAR_HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def server(text: str) -> tuple[str, str]:
    name, url = text.split("=", 1)
    return name, url


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", type=server, metavar="NAME=URL", help="its first model is used")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(USUAL))
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=3, metavar="1..20")
    parser.add_argument("--plot", type=Path, metavar="SVG")
    parser.add_argument("--aloft", default="target/release/aloft")
    options = parser.parse_args()

    rates: Rates = {}
    for workload in options.workloads * options.rounds:
        for name, url in options.servers:
            rate = WORKLOADS[workload].tokens_per_second(options.aloft, url)
            rates.setdefault(workload, {}).setdefault(name, []).append(rate)
            print(f"{workload}, {name}: {rate:.1f}", file=sys.stderr)
    print(table(rates))
    if options.plot:
        options.plot.write_text(plot(rates))


if __name__ == "__main__":
    main()
