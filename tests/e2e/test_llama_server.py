"""Real llama-server, as a managed engine. LLAMA_CPP names its folder."""

import json
import os
import re
import signal

import openai
import pytest
from conftest import FIXTURES, ready_workers, run, serving, wait_until
from engines import (
    assert_books_balance,
    assert_extensions_are_honoured,
    client_at,
    content,
    disturbed,
    engine_pids,
    user,
    wait_for_replicas,
)
from needs import LLAMA_CPP

pytestmark = pytest.mark.needs("llama.cpp")

COLOURS = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 8, "maxItems": 8}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "colours", "schema": COLOURS}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, f16):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "models.toml").write_text(
        f"[cache]\nsize = 0\n[pools.local]\nhourly_usd = 3.6\nthreads = 1\n[workloads.a]\n[workloads.b]\n"
        f"[models.m]\nsource = '{f16}'\ncontext = 1024\nbatch_sequences = 2\n"
        f"engine = {{ kind = 'llama-server', command = ['{LLAMA_CPP}/llama-server'] }}\n"
    )
    return folder


@pytest.fixture(scope="module")
def clients(folder):
    with serving(folder, is_gentle=True) as url:
        wait_for_replicas(folder, "m", 1)
        yield [client_at(url, run(folder, "keys", "create", name).strip()) for name in "ab"]
    assert_books_balance(folder)


def chat(client, question, **options):
    return client.chat.completions.create(model="m", messages=user(question), temperature=0, **options)


def kill(folder):
    os.kill(engine_pids(folder / "log")[-1], signal.SIGKILL)


def test_a_prefix_is_reused_only_within_its_workload(folder, clients):
    [replica] = ready_workers(folder)[0]["replicas"]
    assert (replica["kv_cache_tokens"], replica["batch_sequences"], replica["engine"]["context"]) == (2048, 2, 1024)
    a, b = clients
    for options in ({}, {"response_format": AS_JSON}):
        question = f"{options} " + "Hello there. " * 20
        usages = [chat(client, question, max_tokens=1, **options).usage for client in (a, a, b, b)]
        cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
        # Each workload's earlier requests began with the same system prompt, which is shorter than this.
        assert cached[0] < 40 < cached[1] and cached[2] < 40 < cached[3] and all(usage.cost > 0 for usage in usages)
        assert options or cached[0] == cached[2] == 0


def test_formats_are_enforced_and_replies_have_openais_shape(clients):
    client = clients[0]
    for any_json in ({"type": "json_object"}, {"type": "json_schema", "json_schema": {"name": "any", "schema": {}}}):
        assert chat(client, "Hi", max_tokens=12, response_format=any_json).choices[0].message.content.startswith("{")
    reply = client.completions.create(model="m", prompt="Hi", max_tokens=2, extra_body={"response_format": AS_JSON})
    assert reply.choices[0].text.startswith("[")
    [choice] = client.completions.create(model="m", prompt="One, two", max_tokens=3, temperature=0, logprobs=2).choices
    assert "".join(choice.logprobs.tokens) == choice.text and list(map(len, choice.logprobs.top_logprobs)) == [2] * 3
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        client.completions.create(model="m", prompt="Hi", max_tokens=0)


def test_it_takes_zods_field_types_and_the_header_says_what_it_ignores(clients):
    def complete(schema, max_tokens):
        wanted = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
        options = {"model": "m", "prompt": "JSON:", "temperature": 0, "max_tokens": max_tokens, "extra_body": wanted}
        reply = clients[0].completions.with_raw_response.create(**options)
        return reply.parse().choices[0].text, reply.headers.get("x-aloft-unenforced")

    # Each request takes a while, so this takes one form of each type of the newest zod, which has the most.
    lines = map(json.loads, (FIXTURES / "schemas/fields.jsonl").read_text().splitlines())
    for line in {line["type"]: line for line in lines if line["library"].startswith("zod 4.6")}.values():
        assert complete(line["schema"], 1)[0].startswith("{"), line
    text, unenforced = complete({"type": "string", "pattern": r"^(?:\d{2}\.){2}$", "maxLength": 9}, 20)
    assert re.fullmatch(r"(\d\d\.){2}", json.loads(text)) and unenforced == "response_format#/maxLength"


def test_other_servers_fields_are_honoured_or_refused(clients):
    assert_extensions_are_honoured(clients[0], has_min_tokens=False)
    for field, value in {"min_tokens": 5, "guided_regex": "a+"}.items():
        with pytest.raises(openai.BadRequestError, match=field):
            chat(clients[0], "Hi", extra_body={field: value})


def test_no_token_inside_a_character_is_lost(clients):
    for tokens in range(7, 10):
        options = {"model": "m", "prompt": "🙂 日本語 " * 8, "temperature": 0, "max_tokens": tokens}
        reply = clients[0].completions.create(**options)
        # With logprobs, llama-server writes the text itself.
        own = clients[0].completions.create(**options, logprobs=1).choices[0].text
        assert reply.choices[0].text.rstrip("\ufffd") == own.rstrip("\ufffd") and not own.isascii()
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (tokens, "length")


def test_streams_survive_a_killed_engine(folder, clients):
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 50}
    stream = chat(clients[0], "Count from 1 to 50.", extra_body={"ignore_eos": True}, **options)
    chunks = list(disturbed(stream, 10, lambda: kill(folder)))
    assert chunks[-1].usage.completion_tokens == 50
    assert (
        content(chunks)[:30] == chat(clients[0], "Count from 1 to 50.", max_tokens=30).choices[0].message.content[:30]
    )

    stream = chat(clients[0], "List colours.", response_format=AS_JSON, **options)
    assert len(json.loads(content(disturbed(stream, 10, lambda: kill(folder))))) == 8
    assert wait_until(lambda: len(engine_pids(folder / "log")) == 3)


def test_what_llama_server_would_ignore_is_refused(clients):
    tools = [{"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}}]
    with pytest.raises(openai.BadRequestError, match="chat template has none"):
        chat(clients[0], "What is the time?", tools=tools, tool_choice="required", max_tokens=9)
    with pytest.raises(openai.BadRequestError, match="cannot `echo`"):
        clients[0].completions.create(model="m", prompt="Hello", echo=True, logprobs=1)
