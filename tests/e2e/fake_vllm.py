"""A scripted stand-in for vLLM with aloft's scheduler, to test supervision in seconds.

Its next token depends only on how many there have been. It notes its flags and each request in the folder FAKE_FOLDER,
and a file there named `fail` makes it fail to start. After SIGUSR1 its server lives on, and fails every request.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

FOLDER = Path(os.environ["FAKE_FOLDER"])
STEP_SECONDS = 0.01
FIRST_TOKEN = 1_000

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--uds")
parser.add_argument("--fake-version", default="0.32.0")
options, _ = parser.parse_known_args()
steps, steps_lock = socket.socket(socket.AF_UNIX), threading.Lock()
core_is_dead = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: core_is_dead.set())


def note(name, facts):
    with (FOLDER / name).open("a") as file:
        file.write(json.dumps(facts) + "\n")


def tell(line):
    with steps_lock:
        steps.sendall(json.dumps(line).encode() + b"\n")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def send(self, event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def step(self, **work):
        time.sleep(STEP_SECONDS)
        if core_is_dead.is_set():
            raise BrokenPipeError
        tell({"step": {"work": [{"job": int(self.headers["x-request-id"].removeprefix("aloft-")), **work}]}})

    def do_GET(self):
        self.reply(503 if self.path == "/health" and core_is_dead.is_set() else 200, {"version": options.fake_version})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        note("requests", {"pid": os.getpid(), "path": self.path, **body})
        if core_is_dead.is_set():
            return self.reply(500, {"error": {"message": "EngineCore encountered an issue."}})
        if self.path == "/tokenize":
            return self.reply(200, {"count": 77})
        if self.path == "/v1/embeddings":
            self.step(prefill=3)
            return self.reply(200, {"data": [{"index": 0, "embedding": [0.6, 0.8]}], "usage": {"prompt_tokens": 3}})
        if body.get("max_tokens", 0) > 400:
            return self.reply(400, {"error": {"message": "This model's maximum context length is 400 tokens."}})
        if any(turn["role"] == "tool" and isinstance(turn["content"], list) for turn in body.get("messages", [])):
            return self.reply(400, {"error": {"message": "novel is not a multimodal model"}})
        self.send_response(200)
        self.end_headers()
        with suppress(BrokenPipeError):
            self.tokens(body) if self.path == "/inference/v1/generate" else self.rendered(body)

    def tokens(self, body):
        settings = body["sampling_params"]
        done = len((settings.get("extra_args") or {}).get("aloft_resume", []))
        for count in range(done, settings["max_tokens"]):
            self.step(**{"prefill": len(body["token_ids"]) + done} if count == done else {"decode": 1})
            finish = "length" if count + 1 == settings["max_tokens"] else None
            self.send({"choices": [{"token_ids": [FIRST_TOKEN + count], "finish_reason": finish}]})

    def rendered(self, body):
        """A file named `garble` makes a resumed answer differ."""
        length, done = body.get("max_tokens", 50), len(body.get("vllm_xargs", {}).get("aloft_resume", []))
        word = "other" if done and (FOLDER / "garble").exists() else "word"
        for count in range(done, length):
            self.step(**{"prefill": 9 + done} if count == done else {"decode": 1})
            said = range(0 if count == done else count, count + 1)
            choice = {"index": 0, "token_ids": list(said), "finish_reason": "length" if count + 1 == length else None}
            text = "".join(f"{word}{number} " for number in said)
            choice |= {"delta": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
            self.send({"choices": [choice]})
        self.send({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": length}})


if (FOLDER / "fail").exists():
    print("(EngineCore pid=1) ERROR 01-01 [core.py:1] ValueError: No available memory for the cache blocks.")
    sys.exit("RuntimeError: Engine core initialization failed.")
# Like vLLM's own children, this one does not notice that its parent has gone.
child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
note("starts", {"pid": os.getpid(), "child": child.pid, "flags": sys.argv[1:], "env": dict(os.environ)})
steps.connect(os.environ["ALOFT_ENGINE_FOLDER"] + "/steps.sock")
tell({"limits": {"context": 400, "kv_tokens": 12_345, "batch_sequences": 7}})
ThreadingUnixStreamServer(options.uds, Handler).serve_forever()
