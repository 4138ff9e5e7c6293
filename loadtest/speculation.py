"""Times one stream on real text, on servers that run the same model with speculation and without.

    python loadtest/speculation.py off=http://127.0.0.1:8080 on=http://127.0.0.1:8081

Each figure is output tokens a second after the first token. The texts are Python's own source and manual, and each is
sent once. Start the servers afresh for each run, so that none has seen them.
"""

import argparse
import calendar
import colorsys
import fnmatch
import inspect
import json
import shlex
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any
from urllib.request import Request, urlopen

from compare import server

WAIT_LIMIT_SECONDS = 900
MAX_TOKENS = 160
RENAMES: list[tuple[Callable[..., Any], str, str]] = [
    (colorsys.rgb_to_hsv, "maxc", "largest"),
    (fnmatch.filter, "result", "matches"),
    (shlex.quote, "s", "text"),
    (calendar.monthrange, "ndays", "length"),
]
PEOPLE = [
    "Ada Lovelace, born in London in 1815, was a mathematician who wrote about the Analytical Engine.",
    "The chemist Marie Curie came from Warsaw. She was born in 1867, and is known for her work on radioactivity.",
    "Srinivasa Ramanujan (born 1887 in Erode) was a mathematician, famous for his infinite series.",
    "Born in New York in 1906, Grace Hopper became a computer scientist and wrote one of the first compilers.",
]
PERSON = {"full_name": "string", "year_of_birth": "integer", "place_of_birth": "string", "main_occupation": "string"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in (PERSON | {"is_still_alive": "boolean"}).items()},
    "required": [*PERSON, "is_still_alive"],
    "additionalProperties": False,
}
QUESTIONS = ["Why is the sea salty?", "Tell a story about a lighthouse.", "How is bread made?", "What is inflation?"]


def ask(text: str, **settings: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": MAX_TOKENS} | settings


def passage(topic: str) -> str:
    return " ".join(topics[topic].split("\n", 2)[2].split()[:100])


TASKS = {
    "editing": [
        ask(f"Rename `{old}` to `{new}` in this function.\n\n```python\n{inspect.getsource(function)}```")
        for function, old, new in RENAMES
    ],
    "quoting": [
        ask(f"Repeat this text word for word.\n\n{passage(topic)}")
        for topic in ["objects", "exceptions", "truth", "context-managers"]
    ],
    "JSON": [
        ask(
            f"Describe this person in JSON.\n\n{text}",
            response_format={"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}},
        )
        for text in PEOPLE
    ],
    "free text": [ask(question, temperature=0.7, seed=1) for question in QUESTIONS],
}


def decode(url: str, request: dict[str, Any]) -> tuple[int, float]:
    """The tokens after the first, and the seconds that they took."""
    with urlopen(f"{url}/v1/models", timeout=WAIT_LIMIT_SECONDS) as listing:
        model = json.load(listing)["data"][0]["id"]
    body = request | {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    post = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(post, timeout=WAIT_LIMIT_SECONDS) as reply:
        chunks = [(time.monotonic(), json.loads(line[5:])) for line in reply if line.startswith(b"data: {")]
    times = [at for at, chunk in chunks if any(choice["delta"].get("content") for choice in chunk["choices"])]
    return chunks[-1][1]["usage"]["completion_tokens"] - 1, chunks[-1][0] - times[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", type=server, metavar="NAME=URL", help="its first model is used")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()

    print(f"| | {' | '.join(name for name, _ in options.servers)} |\n|{'---|' * (len(options.servers) + 1)}")
    for task in options.tasks:
        # The servers take turns, so that a slow spell of the machine falls on them all.
        rounds = [[decode(url, request) for _, url in options.servers] for request in TASKS[task]]
        rates = [sum(tokens for tokens, _ in own) / sum(took for _, took in own) for own in zip(*rounds, strict=True)]
        print(f"| {task} | {' | '.join(f'{rate:.1f}' for rate in rates)} |", flush=True)
        print([[(tokens, round(tokens / took)) for tokens, took in own] for own in rounds], file=sys.stderr)


if __name__ == "__main__":
    main()
