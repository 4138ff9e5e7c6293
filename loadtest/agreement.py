"""Checks the simulator against a running worker, or `aloft loadtest` against guidellm, and prints a table.

    python loadtest/agreement.py simulator
    python loadtest/agreement.py guidellm --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

Each measured figure is the median over the rounds. The two sides take turns, since a machine's speed wanders.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
Figures = dict[str, float]
# A scenario, and its rate as a multiple of the highest that chat.toml could be served at. The last is
# near saturation, where a small error in speed is a large one in latency.
PREDICTED = [("retrieval.toml", 0.5), ("burst.toml", 4.0), ("burst.toml", 2.0)]
LATENCIES = ["first_token_ms", "per_token_ms", "latency_ms"]
STREAMS = [1, 8]
SECONDS = 20
OUTPUT_TOKENS = 64


def aloft(program: str, *arguments: object) -> Any:
    """A run that misses its SLO exits 1, and still reports."""
    done = subprocess.run([program, *map(str, arguments), "--json"], capture_output=True, text=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def medians(report: Any) -> Figures:
    latencies = {f"median {key}": report[key]["p50"] for key in LATENCIES}
    return {"goodput_per_second": report["goodput_per_second"], **latencies}


def show(title: str, ours: list[Figures], theirs: list[Figures]) -> None:
    for key in ours[0]:
        one, other = (statistics.median(figures[key] for figures in rounds) for rounds in (ours, theirs))
        print(f"| {title} | {key} | {one:.4g} | {other:.4g} | {one / other - 1:+.0%} |", flush=True)


def check_simulator(options: argparse.Namespace, folder: Path) -> None:
    profile, server = folder / "profile.toml", ["--url", options.url]
    sweep = ["--sweep", "--duration", f"{options.sweep_seconds}s", "--profile", profile]
    swept = aloft(options.aloft, "loadtest", HERE / "chat.toml", *server, *sweep)
    print(profile.read_text(), "| workload | figure | simulated | measured | difference |", sep="\n")
    for name, multiple in PREDICTED:
        traffic = [HERE / name, "--rate", f"{swept['sweep']['max_rate'] * multiple:.2g}"]
        simulated = aloft(options.aloft, "simulate", *traffic, "--profile", profile, "--policy", "aloft")
        measured = [medians(aloft(options.aloft, "loadtest", *traffic, *server)) for _ in range(options.rounds)]
        show(f"{name} at {traffic[2]}", [medians(simulated["policies"]["aloft"]["traffic"])], measured)


def run_guidellm(options: argparse.Namespace, streams: int, path: Path) -> tuple[Figures, int]:
    settings = {
        "backend": f"openai_http,target={options.url}",
        "tokenizer": f"hf_auto,model={options.tokenizer}",
        "profile": f"concurrent,streams={streams}",
        "data": f"synthetic_text,prompt_tokens=128,output_tokens={OUTPUT_TOKENS}",
        "constraint": f"max_requests,count={16 + 4 * streams}",
        "seed": f"static,value={random.randrange(1 << 30)}",  # or the prefix cache would have its prompts
        "output": f"json,path={path}",
    }
    flags = [f"--{flag}=kind={value}" for flag, value in settings.items()]
    subprocess.run([options.guidellm, "run", "--disable-console", *flags], check=True, capture_output=True)
    metrics = json.loads(path.read_text())["benchmarks"][0]["metrics"]

    def mean(key: str) -> float:
        return float(metrics[key]["successful"]["mean"])

    figures = {
        "output_tokens_per_second": mean("output_tokens_per_second"),
        "mean first_token_ms": mean("time_to_first_token_ms"),
        "mean per_token_ms": mean("inter_token_latency_ms"),
        "mean latency_ms": mean("request_latency") * 1000,
    }
    return figures, round(mean("prompt_token_count"))


def check_guidellm(options: argparse.Namespace, folder: Path) -> None:
    print("| workload | figure | loadtest | guidellm | difference |")
    for streams in STREAMS:
        ours, theirs = [], []
        for _ in range(options.rounds):
            figures, prompt_tokens = run_guidellm(options, streams, folder / "guidellm.json")
            lengths = ["--input-tokens", prompt_tokens, "--output-tokens", OUTPUT_TOKENS]
            clients = ["--chat", "--concurrency", streams, "--duration", f"{SECONDS}s"]
            report = aloft(options.aloft, "loadtest", "--url", options.url, *clients, *lengths)
            means = {f"mean {key}": report[key]["mean"] for key in LATENCIES}
            ours.append({"output_tokens_per_second": report["output_tokens_per_second"], **means})
            theirs.append(figures)
        show(f"{streams} at once", ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["simulator", "guidellm"])
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--aloft", default="target/release/aloft")
    parser.add_argument("--guidellm", default="guidellm")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sweep-seconds", type=int, default=60, help="of each of the sweep's trials")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (check_simulator if options.check == "simulator" else check_guidellm)(options, Path(folder))


if __name__ == "__main__":
    main()
