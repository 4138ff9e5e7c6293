"""Times transformers for `aloft gpu-check`. It takes its job as JSON, and prints its figures as JSON."""

import json
import statistics
import sys
import time
from typing import Any

import torch
import transformers


def step(model: Any, tokens: Any, cache: Any) -> tuple[float, Any, Any]:
    """One greedy step, timed until its tokens are on the host."""
    started = time.perf_counter()
    output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
    picked = output.logits.argmax(dim=-1)
    picked.tolist()
    return time.perf_counter() - started, picked, output.past_key_values


def measure(model: Any, count: int, job: dict[str, Any]) -> dict[str, Any]:
    prompts = torch.randint(model.config.vocab_size, (count, job["prompt_tokens"]), device=model.device)
    try:
        step(model, prompts, None)
        prefill, tokens, cache = step(model, prompts, None)
        times = []
        for _ in range(job["answer_tokens"] - 1):
            seconds, tokens, cache = step(model, tokens, cache)
            times.append(seconds)
    except torch.cuda.OutOfMemoryError:
        return {"sequences": count, "fits": False}
    return {
        "sequences": count,
        "fits": True,
        "prefill": {"tokens_per_second": prompts.numel() / prefill},
        "decode": {"tokens_per_second": count / statistics.median(times)},
    }


def main() -> None:
    job = json.loads(sys.argv[1])
    is_old = job["device"] != "cpu" and torch.cuda.get_device_capability(job["device"]) < (8, 0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["folder"], torch_dtype=torch.float16 if is_old else torch.bfloat16
    )
    model.to(job["device"])
    with torch.inference_mode():
        speeds = [measure(model, count, job) for count in job["sequences"]]
    print(json.dumps({"version": transformers.__version__, "precision": "f16" if is_old else "bf16", "speeds": speeds}))


main()
