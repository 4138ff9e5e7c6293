"""Compares what `aloft size` predicts with the peak resident memory of a gateway under that load.

    python loadtest/memory.py target/release/aloft

It downloads the models below (4.5 GB), and takes a few minutes.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from gateway import Gateway, serving

# Source, precision, context and concurrency.
LOADS = [
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "f32", 1024, 4),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "q4", 512, 1),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "q8", 1024, 8),
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "q4", 512, 2),
    ("sentence-transformers/all-MiniLM-L6-v2", "q8", 256, 4),
]
# Long enough that every sequence is still running when the last one has read its prompt.
ANSWER_TOKENS = 64


def fill(gateway: Gateway, is_encoder: bool, context: int, seed: int) -> None:
    if is_encoder:
        gateway.post("/v1/embeddings", {"model": "m", "input": f"{seed} " * (context - 2)})
    else:
        prompt = random.Random(seed).choices(range(100, 30_000), k=context - ANSWER_TOKENS)
        body = {"model": "m", "prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
        gateway.post("/v1/completions", body)


def measure(source: str, precision: str, context: int, concurrency: int) -> None:
    with serving(
        f'[models.m]\nsource = "{source}"\nprecision = "{precision}"\ncontext = {context}', __doc__
    ) as gateway:
        sized = json.loads(gateway.command("size", "m", "--concurrency", str(concurrency), "--json"))
        predicted = next(row["total_bytes"] for row in sized["precisions"] if row["precision"] == precision) / 2**20
        with ThreadPoolExecutor(concurrency) as clients:
            list(clients.map(partial(fill, gateway, sized["architecture"] == "bert", context), range(concurrency)))
        peak = gateway.peak_mib()
    print(f"{source} at {precision}, {concurrency} x {context}:", end=" ")
    print(f"predicted {predicted:.0f} MiB, peak {peak:.0f} MiB ({predicted / peak - 1:+.1%})")


if __name__ == "__main__":
    for load in LOADS:
        measure(*load)
