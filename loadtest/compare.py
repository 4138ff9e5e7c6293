"""Times four workloads on OpenAI-compatible servers on this machine, in turns, and prints a table.

    python loadtest/compare.py aloft=8080/chat vllm=8001/m

Each figure is the median, over the rounds, of tokens a second of wall time as the server's `usage`
counts them. Prompts are new random words every time, so no cached answer can help.
"""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection

# Each is one token in common vocabularies.
WORDS = ["time", "year", "way", "day", "man", "world", "life", "hand", "part", "place", "work", "week", "case", "point"]
REQUEST_LIMIT_SECONDS = 600


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    own_tokens: int
    new_tokens: int
    shared_tokens: int = 0
    counted: str = "completion_tokens"


WORKLOADS = {
    "solo": Workload(clients=1, requests=2, own_tokens=32, new_tokens=128),
    "prefill": Workload(clients=1, requests=2, own_tokens=1024, new_tokens=1, counted="prompt_tokens"),
    "batch16": Workload(clients=16, requests=16, own_tokens=128, new_tokens=128),
    "shared_prefix": Workload(clients=16, requests=16, own_tokens=16, new_tokens=32, shared_tokens=1024),
}
WARM_UP = Workload(clients=1, requests=1, own_tokens=64, new_tokens=4)


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    model: str

    def tokens_per_second(self, workload: Workload) -> float:
        shared = random.choices(WORDS, k=workload.shared_tokens)
        prompts = [" ".join(shared + random.choices(WORDS, k=workload.own_tokens)) for _ in range(workload.requests)]
        with ThreadPoolExecutor(workload.clients) as clients:
            started = time.monotonic()
            tokens = sum(clients.map(lambda prompt: self.counted_tokens(prompt, workload), prompts))
            return tokens / (time.monotonic() - started)

    def counted_tokens(self, prompt: str, workload: Workload) -> int:
        settings = {"max_tokens": workload.new_tokens, "temperature": 0, "ignore_eos": True}
        body = json.dumps({"model": self.model, "prompt": prompt, **settings})
        connection = HTTPConnection("127.0.0.1", self.port, timeout=REQUEST_LIMIT_SECONDS)
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            if response.status != 200:
                raise OSError(f"{self.name} answered {response.status}: {response.read().decode()}")
            return int(json.load(response)["usage"][workload.counted])


def server(text: str) -> Server:
    name, address = text.split("=", 1)
    port, model = address.split("/", 1)
    return Server(name, int(port), model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", type=server, metavar="NAME=PORT/MODEL")
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=5, metavar="1..20")
    options = parser.parse_args()
    servers: list[Server] = options.servers

    rates: dict[tuple[Server, str], list[float]] = {}
    try:
        for each in servers:
            each.tokens_per_second(WARM_UP)
        for name, workload in list(WORKLOADS.items()) * options.rounds:
            for each in servers:
                rates.setdefault((each, name), []).append(each.tokens_per_second(workload))
    except OSError as error:
        parser.exit(1, f"error: {error}\n")

    print("| |", " | ".join(WORKLOADS), "|\n" + "|---" * (len(WORKLOADS) + 1) + "|")
    for each in servers:
        runs = (rates[each, name] for name in WORKLOADS)
        cells = (f"{statistics.median(run):.0f} ({min(run):.0f}–{max(run):.0f})" for run in runs)
        print(f"| {each.name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
