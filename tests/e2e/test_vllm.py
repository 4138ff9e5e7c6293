"""Real vLLM on the CPU, as a managed engine and as an upstream. VLLM_PYTHON names the Python that has it."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import anthropic
import openai
import pytest
from conftest import free_port, is_listening, ready_workers, report, run, running, serving, wait_until
from engines import (
    SMALL,
    assert_books_balance,
    assert_extensions_are_honoured,
    client_at,
    content,
    disturbed,
    engine_pids,
    is_running,
    png,
    user,
    wait_for_replicas,
)
from needs import VLLM_PYTHON

pytestmark = [pytest.mark.engines, pytest.mark.needs("vllm")]

LOCAL = "[pools.local]\nhourly_usd = 3.6\n"
WORDS = {"type": "array", "items": {"enum": ["north", "south", "east", "west"]}, "minItems": 30, "maxItems": 30}
ROUTE = {"type": "object", "properties": {"turns": WORDS}, "required": ["turns"], "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "walk", "description": "Walks.", "parameters": ROUTE, "strict": True}}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "route", "schema": ROUTE}}}
AS_CALL = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "walk"}}}
# No model this small calls a tool unasked, so a pattern makes it write the call that vLLM's parser then has to find.
WRITTEN_CALL = (
    r'<tool_call>\{"name": "walk", "arguments": \{"turns": \[("north", |"south", ){29}"east"\]\}\}</tool_call>'
)
AS_PARSED_CALL = {"tools": [{"type": "function", "function": TOOL["function"] | {"strict": False}}]}
AS_PARSED_CALL["extra_body"] = {"structured_outputs": {"regex": WRITTEN_CALL}}
WRITE_ADAPTER = """
import json, pathlib, sys, torch, safetensors.torch
folder = pathlib.Path(sys.argv[1])
folder.mkdir()
torch.manual_seed(0)
name = "base_model.model.model.layers.{}.self_attn.o_proj.lora_{}.weight".format
shapes = {"A": (8, 576), "B": (576, 8)}
tensors = {name(layer, part): torch.randn(shape) / 30 for layer in range(30) for part, shape in shapes.items()}
safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
config = {"peft_type": "LORA", "r": 8, "lora_alpha": 12, "use_rslora": True, "target_modules": ["o_proj"]}
(folder / "adapter_config.json").write_text(json.dumps(config))
"""


def model(source, *args, more=""):
    """In f32, since vLLM is far slower in bf16 on a CPU that has no instructions for that."""
    command = json.dumps([str(VLLM_PYTHON), "-m", "vllm.entrypoints.openai.api_server"])
    engine = f"kind = 'vllm', command = {command}, args = {json.dumps(['--enforce-eager', *args])}"
    return (
        f"[models.m]\nsource = '{source}'\nprecision = 'f32'\nkv_cache = '800 MiB'\nengine = {{ {engine} }}\n{more}\n"
    )


@contextmanager
def gateway(folder, registry, replicas=1):
    (folder / "models.toml").write_text("[cache]\nsize = 0\n" + registry)
    with serving(folder, is_gentle=True) as url:
        wait_for_replicas(folder, "m", replicas)
        yield client_at(url)


def through_a_fault(client, fault, messages=None, calls=(AS_CALL,)):
    """Streams text, JSON and tool calls at once, and calls `fault` when all are in their middle."""
    kinds = [{"max_tokens": 120, "extra_body": {"ignore_eos": True}}, AS_JSON, *calls]
    messages, heard = messages or user("Plan a long walk."), [[] for _ in kinds]

    def stream(chunks, **options):
        options = {"max_tokens": 250, "temperature": 0, "stream_options": {"include_usage": True}} | options
        for chunk in client.chat.completions.create(model="m", messages=messages, stream=True, **options):
            chunks.append(chunk)

    with ThreadPoolExecutor() as threads:
        streams = [threads.submit(stream, chunks, **options) for chunks, options in zip(heard, kinds, strict=True)]
        wait_until(lambda: all(len(chunks) >= 8 for chunks in heard) or any(each.done() for each in streams))
        assert not any(each.done() and not each.result() for each in streams)
        fault()
        for each in streams:
            each.result()

    text, as_json, *as_calls = heard
    assert text[-1].usage.completion_tokens == 120 and text[-2].choices[0].finish_reason == "length"
    assert len(json.loads(content(as_json))["turns"]) == 30
    for as_call in as_calls:
        parts = [call for chunk in as_call[:-1] for call in chunk.choices[0].delta.tool_calls or []]
        assert [call.function.name for call in parts if call.function.name] == ["walk"] and not content(as_call)
        assert len({call.id for call in parts if call.id}) == 1
        assert len(json.loads("".join(call.function.arguments or "" for call in parts))["turns"]) == 30


def test_tokens_prefixes_cost_and_streams_that_survive_a_killed_engine(tmp_path):
    with gateway(tmp_path, model(SMALL, more="context = 2048") + LOCAL + "[workloads.a]\n[workloads.b]\n") as client:
        [replica] = ready_workers(tmp_path)[0]["replicas"]
        assert replica["engine"]["version"].startswith("0.32") and not replica["engine"]["warning"]
        assert 16_000 < replica["kv_cache_tokens"] < 20_000

        a, b = (client.with_options(api_key=run(tmp_path, "keys", "create", name).strip()) for name in "ab")
        question = {"model": "m", "messages": user("Bonjour! " * 100 + "What is the capital of France?")}
        cold, warm, other = (each.chat.completions.create(**question, max_tokens=1).usage for each in (a, a, b))
        cached = [usage.prompt_tokens_details.cached_tokens for usage in (cold, warm, other)]
        assert cached[0] == cached[2] == 0 and cached[1] >= 256 and min(cold.cost, warm.cost) > 0

        options = {"model": "m", "temperature": 0, "max_tokens": 12}
        reply = a.chat.completions.create(
            messages=user("What is the capital of France?"), logprobs=True, top_logprobs=2, **options
        )
        first = reply.choices[0].logprobs.content[0]
        assert "Paris" in reply.choices[0].message.content
        assert len(first.top_logprobs) == 2 and first.top_logprobs[0].logprob == first.logprob
        scored = a.completions.create(prompt="The capital of France", echo=True, logprobs=1, **options).choices[0]
        assert scored.text.startswith("The capital of France") and scored.logprobs.token_logprobs[3] < 0

        assert_extensions_are_honoured(a)

        [pid] = engine_pids(tmp_path / "log")
        through_a_fault(a, lambda: os.kill(pid, signal.SIGKILL))
    wait_until(lambda: not any(map(is_running, engine_pids(tmp_path / "log"))))
    assert_books_balance(tmp_path)


def test_streams_survive_a_killed_worker_and_a_spot_notice(tmp_path):
    spot = "[pools.spot]\nprovider = 'process'\ntier = 'spot'\nhourly_usd = 1\nmin_machines = 1\nmax_machines = 2\n"
    with gateway(tmp_path, model(SMALL, more="context = 2048") + spot) as client:
        for fault in (signal.SIGKILL, signal.SIGTERM):
            wait_for_replicas(tmp_path, "m", 1)
            worker, engine = (
                int(ready_workers(tmp_path)[0]["instance"]),
                engine_pids(tmp_path / ".aloft/workers.log")[-1],
            )
            through_a_fault(client, lambda worker=worker, fault=fault: os.kill(worker, fault))
            assert not is_running(engine)
    assert_books_balance(tmp_path)


def test_images_in_every_format_and_failover_of_what_vllm_renders(tmp_path):
    # One tile for each image keeps a CPU's prefill short.
    args = ["--mm-processor-kwargs", '{"do_image_splitting": false}', "--limit-mm-per-prompt", '{"image": 1}']
    args += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with gateway(
        tmp_path, model("HuggingFaceTB/SmolVLM-256M-Instruct", *args, more="context = 2048") + LOCAL
    ) as client:
        question, options = "What colour is this?", {"model": "m", "temperature": 0}
        red = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(255, 0, 0)}"}}]
        red.append({"type": "text", "text": question})
        reply = client.chat.completions.create(messages=user(red), max_tokens=16, **options)
        plain = client.chat.completions.create(messages=user(question), max_tokens=1, **options)
        assert "red" in reply.choices[0].message.content.lower()
        assert reply.usage.prompt_tokens >= plain.usage.prompt_tokens + 64 and reply.usage.cost > 0

        blue = [{"type": "input_image", "image_url": f"data:image/png;base64,{png(0, 0, 255)}"}]
        blue.append({"type": "input_text", "text": question})
        assert "blue" in client.responses.create(input=user(blue), max_output_tokens=16, **options).output_text.lower()

        messages = anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key="unused").messages
        block = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png(255, 0, 0)}}]
        block = user([*block, {"type": "text", "text": question}])
        reply = messages.create(model="m", messages=block, max_tokens=4_000, extra_body={"temperature": 0})
        assert "red" in reply.content[0].text.lower()
        assert messages.count_tokens(model="m", messages=block).input_tokens == reply.usage.input_tokens
        with pytest.raises(openai.BadRequestError):
            broken = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
            client.chat.completions.create(messages=user(broken), **options)

        [pid] = engine_pids(tmp_path / "log")
        through_a_fault(client, lambda: os.kill(pid, signal.SIGTERM), user(red), [AS_CALL, AS_PARSED_CALL])
    assert_books_balance(tmp_path)


def test_an_adapter_answers_as_on_alofts_engine(tmp_path):
    adapter = tmp_path / "adapter"
    subprocess.run([VLLM_PYTHON, "-c", WRITE_ADAPTER, adapter], check=True)
    tables = f"[models.own]\nsource = '{SMALL}'\nprecision = 'f32'\ncontext = 256\n"
    tables += "".join(f"[models.on-{base}]\nbase = '{base}'\nadapter = '{adapter}'\n" for base in ["m", "own"])
    with gateway(tmp_path, model(SMALL, more="context = 256") + tables + LOCAL) as client:

        def logprobs(name):
            reply = client.completions.create(model=name, prompt="The sky is", max_tokens=4, temperature=0, logprobs=1)
            return reply.choices[0].logprobs.token_logprobs

        with ThreadPoolExecutor() as pool:
            base, adapted, expected = pool.map(logprobs, ["m", "on-m", "on-own"])
        assert adapted == pytest.approx(expected, abs=0.05) and base != pytest.approx(expected, abs=0.05)
    assert_books_balance(tmp_path)


def test_embeddings(tmp_path):
    with gateway(tmp_path, model("sentence-transformers/all-MiniLM-L6-v2") + LOCAL) as client:
        reply = client.embeddings.create(model="m", input=["A cat sleeps.", "A kitten naps.", "Taxes are due."])
        cat, kitten, taxes = (item.embedding for item in reply.data)
        assert sum(map(float.__mul__, cat, kitten)) > 0.5 > sum(map(float.__mul__, cat, taxes))
        assert reply.usage.prompt_tokens > 15 and reply.usage.cost > 0
        # vLLM's vectors agree with those of aloft's own engine.
        report(tmp_path, "verify", "m", "--against", "sentence-transformers/all-MiniLM-L6-v2")


def test_as_an_upstream(tmp_path):
    port = free_port()
    flags = f"--model {SMALL} --host 127.0.0.1 --port {port} --max-model-len 512 --dtype float32 --enforce-eager"
    flags += " --kv-cache-memory-bytes 500M --enable-prompt-tokens-details"
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    upstream = f"upstream = {{ url = 'http://127.0.0.1:{port}', model = '{SMALL}', kind = 'vllm' }}"
    (tmp_path / "models.toml").write_text(f"[workloads.a]\n[workloads.b]\n[models.m]\nhourly_usd = 360\n{upstream}")
    command = [VLLM_PYTHON, "-m", "vllm.entrypoints.openai.api_server", *flags.split()]
    with running(*command, env=env, process_group=0) as vllm, ending_group(vllm.pid), serving(tmp_path) as url:
        deadline = time.monotonic() + 900
        while not is_listening(port):
            assert vllm.poll() is None and time.monotonic() < deadline
            time.sleep(1)
        a, b = (client_at(url, run(tmp_path, "keys", "create", name).strip()) for name in "ab")
        question = {"model": "m", "messages": user("Bonjour! " * 60), "max_tokens": 1}
        usages = [client.chat.completions.create(**question).usage for client in (a, a, b)]
        assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [False, True, False]
        assert report(tmp_path, "status")["hourly_usd"] == 360 and usages[0].cost > 0

        messages = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=a.api_key, timeout=900).messages
        question = {"model": "m", "messages": user("What is the capital of France?")}
        reply = messages.create(**question, max_tokens=32_000, extra_body={"temperature": 0})
        assert "Paris" in reply.content[0].text
        assert messages.count_tokens(**question).input_tokens == reply.usage.input_tokens
        with pytest.raises(openai.BadRequestError):
            a.chat.completions.create(**question, stream=True, logprobs=True, top_logprobs=25)
        assert report(tmp_path, "status")["upstreams"][0]["servers"][0]["last_failure"] is None

        stream = a.chat.completions.create(**question, stream=True, max_tokens=400, extra_body={"ignore_eos": True})
        with pytest.raises(openai.APIError):
            list(disturbed(stream, 5, vllm.terminate))


@contextmanager
def ending_group(group):
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
