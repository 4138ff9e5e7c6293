"""Measures what LoRA adapters cost: 16 in one batch, and 1,000 that are registered and unused.

    python loadtest/adapters.py target/release/aloft

The adapters have random weights on every matrix of SmolLM2-360M.
"""

import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gateway import Gateway, serving

BASE = '[cache]\nsize = 0\n[models.m]\nsource = "HuggingFaceTB/SmolLM2-360M-Instruct"\n'
LAYERS, HIDDEN, KV_WIDTH, WIDE = 32, 960, 320, 2560
# Outputs and inputs.
MATRICES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV_WIDTH, HIDDEN),
    "self_attn.v_proj": (KV_WIDTH, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (WIDE, HIDDEN),
    "mlp.up_proj": (WIDE, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDE),
}
CLIENTS, TOKENS, ROUNDS = 16, 128, 3
REGISTERED, PAIRS = 1_000, 200


def write_adapter(folder: Path, rank: int, layers: int) -> str:
    """Returns its table for `models.toml`."""
    header, end = {}, 0
    for layer in range(layers):
        for module, (outputs, inputs) in MATRICES.items():
            for part, shape in [("A", (rank, inputs)), ("B", (outputs, rank))]:
                start, end = end, end + 2 * shape[0] * shape[1]
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{part}.weight"
                header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
    # Each number keeps its random sign, and is about 0.004.
    weights = bytearray(random.randbytes(end))
    weights[1::2] = weights[1::2].translate(bytes(byte & 0x80 | 0x3B for byte in range(256)))
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + weights)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return f'[models.{folder.name}]\nbase = "m"\nadapter = "{folder}"\n'


def seconds_for(gateway: Gateway, models: list[str], tokens: int) -> float:
    """One client for each of `models`, with so many tokens in and out."""

    def complete(model: str) -> None:
        prompt = random.choices(range(100, 40_000), k=tokens)
        gateway.post("/v1/completions", {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True})

    started = time.monotonic()
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(complete, models))
    return time.monotonic() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        names = [f"a{number}" for number in range(CLIENTS)]
        busy = BASE + "".join(write_adapter(Path(folder, name), 16, LAYERS) for name in names)
        idle = BASE + "".join(write_adapter(Path(folder, f"idle{number}"), 1, 1) for number in range(REGISTERED))
        with serving(busy, __doc__) as gateway:
            first = seconds_for(gateway, names[:1], 1)
            print(f"An adapter's first request: {first * 1e3:.0f} ms")
            seconds_for(gateway, names, 1)
            for _ in range(ROUNDS):
                base, own = (CLIENTS * TOKENS / seconds_for(gateway, each, TOKENS) for each in [["m"] * CLIENTS, names])
                print(f"Tokens a second: {base:.0f} on the base, {own:.0f} on {CLIENTS} adapters ({own / base:.0%})")

        with serving(BASE, __doc__) as bare, serving(idle, __doc__) as crowded:
            pairs = [[seconds_for(gateway, ["m"], 1) for gateway in [bare, crowded]] for _ in range(PAIRS)]
            for count, gateway, times in zip([0, REGISTERED], [bare, crowded], zip(*pairs, strict=True), strict=True):
                median, memory = statistics.median(times) * 1e3, gateway.memory_mib("VmRSS")
                print(f"With {count} adapters, a token from the base takes {median:.2f} ms, in {memory:.0f} MiB")


if __name__ == "__main__":
    main()
