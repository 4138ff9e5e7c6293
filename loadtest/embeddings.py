"""Compares embedding throughput with sentence-transformers, which must be installed.

    python loadtest/embeddings.py target/release/aloft

The two take turns on the same texts: the sentences and paragraphs of Python's own documentation.
aloft's time includes HTTP, JSON and the ledger; sentence-transformers is called in this process.
"""

import random
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics

from gateway import Gateway, serving
from sentence_transformers import SentenceTransformer  # type: ignore[import-not-found]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PRECISIONS = ["q8", "f32"]
REGISTRY = '[cache]\nsize = "0"\n' + "".join(
    f'[models.{precision}]\nsource = "{MODEL}"\nprecision = "{precision}"\n' for precision in PRECISIONS
)
ROUNDS = 5
CLIENTS = 4


def ask(gateway: Gateway, model: str, batch: int, texts: list[str]) -> None:
    def send(start: int) -> None:
        gateway.post("/v1/embeddings", {"model": model, "input": texts[start:][:batch], "encoding_format": "base64"})

    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(send, range(0, len(texts), batch)))


def measure(gateway: Gateway) -> None:
    peer = SentenceTransformer(MODEL, device="cpu")
    paragraphs = sorted({" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")})
    sentences = sorted({sentence for paragraph in paragraphs for sentence in re.split(r"(?<=\.) ", paragraph)})
    # Short enough that neither side cuts any.
    fitting = [text for text in paragraphs if 200 < len(text) < 1000 and len(peer.tokenizer.encode(text)) <= 256]
    sample = random.Random(0).sample
    short = [text for text in sentences if 20 < len(text) < 200]
    for name, texts, batch in [
        ("sentences, 32 a request", sample(short, 1024), 32),
        ("paragraphs, 32 a request", sample(fitting, 256), 32),
        ("sentences, 1 a request", sample(short, 256), 1),
    ]:
        # The peer gets the whole list at once, so that it can sort by length and pad less.
        runs: dict[str, Callable[[list[str]], object]] = {"peer": partial(peer.encode, batch_size=batch)}
        runs |= {precision: partial(ask, gateway, precision, batch) for precision in PRECISIONS}
        rates: dict[str, list[float]] = {side: [] for side in runs}
        for _ in range(ROUNDS):
            for side, run in runs.items():
                started = time.perf_counter()
                run(texts)
                rates[side].append(len(texts) / (time.perf_counter() - started))
        theirs = statistics.median(rates.pop("peer"))
        ours = (
            f"{side} {statistics.median(own):.0f} ({statistics.median(own) / theirs:.2f}x)"
            for side, own in rates.items()
        )
        print(f"{name}: texts a second: sentence-transformers {theirs:.0f}, aloft", ", ".join(ours))


if __name__ == "__main__":
    with serving(REGISTRY, __doc__) as running:
        measure(running)
