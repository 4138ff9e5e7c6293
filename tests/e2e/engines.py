"""What the tests of managed engines share."""

import base64
import json
import struct
import time
import zlib
from pathlib import Path

import openai
from conftest import report

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def client_at(base_url, key="unused"):
    return openai.OpenAI(base_url=base_url, api_key=key, max_retries=0, timeout=900)


def user(content):
    return [{"role": "user", "content": content}]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def engine_pids(log):
    """Of every engine that the process with this log has started, oldest first."""
    lines = [json.loads(line) for line in log.read_text().split("\n")[:-1] if '"starting an engine"' in line]
    return [line["pid"] for line in lines]


def wait_for_replicas(folder, model, count, limit_seconds=900):
    deadline = time.monotonic() + limit_seconds
    while True:
        status = next(each for each in report(folder, "status")["models"] if each["name"] == model)
        if status["replicas"] == count:
            return
        assert time.monotonic() < deadline and "did not start" not in (status["problem"] or ""), status
        time.sleep(0.2)


def disturbed(stream, after, disturb):
    """Each chunk of a stream. `disturb` is called once `after` of them have come."""
    for number, chunk in enumerate(stream):
        if number == after:
            disturb()
        yield chunk


def content(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def assert_books_balance(folder):
    cost = report(folder, "cost", "--by", "model")
    used = sum(row["used_nano_usd"] for row in cost["rows"])
    allocated = sum(row["allocated_nano_usd"] for row in cost["rows"])
    assert 0 < used <= cost["billed_nano_usd"] == allocated + cost["unallocated_nano_usd"]


def png(red, green, blue, side=64):
    """A square of one colour, in base64."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = (b"\0" + bytes([red, green, blue]) * side) * side
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    data = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return base64.b64encode(data).decode()


def at_root(client, path, **body):
    """For a route that is beside /v1."""
    return client.post(str(client.base_url).removesuffix("/v1/") + path, body=body, cast_to=object)


def assert_extensions_are_honoured(client, has_min_tokens=True):
    """The fields of other servers that every backend honours, on SMALL under the name `m`."""
    question = user("What is the capital of France?")

    def chat(messages=question, **fields):
        options = {"model": "m", "temperature": 0, "max_tokens": 20}
        reply = client.chat.completions.create(messages=messages, extra_body=fields, **options)
        return reply.choices[0].message.content, reply.usage

    assert chat(structured_outputs={"choice": ["Lyon", "Nice"]})[0] in ("Lyon", "Nice")
    assert chat(ebnf='root ::= "<" (root | [0-9]{2}) ">"')[0].strip("<>").isdigit()
    assert json.loads(chat(guided_json={"type": "integer", "minimum": 3, "maximum": 5})[0]) in (3, 4, 5)

    plain, usage = chat()
    assert at_root(client, "/tokenize", messages=question)["count"] == usage.prompt_tokens
    [paris] = at_root(client, "/tokenize", content=" Paris")["tokens"]
    assert at_root(client, "/detokenize", tokens=[paris])["prompt"] == " Paris"
    assert chat(stop_token_ids=[paris])[0] == plain.partition(" Paris")[0] != plain
    begun = {"role": "assistant", "content": "The capital of France is", "prefix": True}
    assert chat([*question, begun])[0].startswith(" Paris")
    if has_min_tokens:
        assert usage.completion_tokens < 15 < chat(min_tokens=15)[1].completion_tokens
