"""The real gateway and a real worker, with a real tokenizer and chat template, and a model that a function scripts."""

import json
import os
import threading
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

from conftest import report, run, running, serving, wait_until
from huggingface_hub import hf_hub_download

CONTEXT = 16_384
REGISTRY = f"""
[models.coder]
source = "./model"
context = {CONTEXT}
aliases = ["claude-coder"]
speculation = "off"  # The script would take a wrong guess for a new prompt.

[pools.scripted]
provider = "manual"

[cache]
size = 0
"""


class Gateway(NamedTuple):
    url: str
    key: str
    prompts: list[str]


def prepare(folder):
    """SmolLM2's tokenizer, with SmolLM3's template, which has tools and reasoning. The weights are only measured."""
    (folder / "models.toml").write_text(REGISTRY)
    model = folder / "model"
    model.mkdir()
    for name in ["tokenizer.json", "model.safetensors"]:
        (model / name).symlink_to(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))
    (model / "chat_template.jinja").symlink_to(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"))
    config = json.loads(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")).read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextmanager
def scripted(folder, answer, listen="127.0.0.1:0"):
    """Serves a folder that `prepare` has filled. `answer` is given each prompt, as the template wrote it."""
    program = Path(os.environ["ALOFT_BINARY"]).parent / "examples" / "scripted_worker"
    prompts = []

    def converse(worker):
        with worker.stdin:
            for line in worker.stdout:
                prompts.append(json.loads(line))
                print(json.dumps(answer(prompts[-1])), file=worker.stdin, flush=True)

    with serving(folder, listen=listen) as url:
        url = url.removesuffix("/v1")
        token = report(folder, "keys", "create", "--pool", "scripted")["key"]
        with running(program, url, token, folder / "model", stdin=PIPE, stdout=PIPE, text=True) as worker:
            threading.Thread(target=converse, args=[worker], daemon=True).start()
            wait_until(lambda: report(folder, "status")["models"][0]["replicas"])
            yield Gateway(url, run(folder, "keys", "create", "default").strip(), prompts)
