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
