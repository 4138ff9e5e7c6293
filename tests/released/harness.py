"""The program under test, and the models and servers around it. Everything is on loopback."""

import json
import math
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPMessage, HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, TypeVar

HERE = Path(__file__).parent
LIMIT_SECONDS = 60
ADMIN_KEY = "admin-key-for-tests"
NOBODY = 65_534
T = TypeVar("T")


def wait_for(what: str, condition: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + LIMIT_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)
    return found


def json_lines(path: Path) -> list[Any]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.startswith("{")]


class Project(ExitStack):
    """A folder to run aloft in. Whatever is started there ends with it."""

    def __init__(self) -> None:
        super().__init__()
        # A provider's call can outlast its gateway by a moment.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        # Nothing is inherited that could name another gateway, database or proxy.
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "HF_HUB_OFFLINE": "1",
            "ALOFT_ADMIN_KEY": ADMIN_KEY,
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }
        write_decoder(self.folder / "tiny", width=32)

    def write(self, name: str, text: str) -> None:
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").rename(self.folder / name)

    def run(self, line: str, code: int = 0) -> str:
        command = [os.environ["ALOFT_BINARY"], *line.split()]
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True, timeout=3 * LIMIT_SECONDS
        )
        assert done.returncode == code, f"`aloft {line}` exited {done.returncode}: {done.stderr}"
        return done.stdout

    def json(self, line: str, code: int = 0) -> Any:
        return json.loads(self.run(f"{line} --json", code))

    def start(self, log: str, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
        with (self.folder / log).open("w") as stderr:
            command = [os.environ["ALOFT_BINARY"], *arguments]
            process = subprocess.Popen(command, cwd=self.folder, env=self.environment | variables, stderr=stderr)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def worker(self, name: str, token: str, *arguments: str) -> subprocess.Popen[bytes]:
        return self.start(f"{name}.log", *arguments, ALOFT_JOIN_TOKEN=token)

    def calls(self, program: str) -> list[Any]:
        """What provider.py has been told."""
        return json_lines(self.folder / f"{program}.calls")

    def boot(self, pool: str) -> subprocess.Popen[bytes]:
        """Starts the worker of the machine that was launched in a `command` pool."""
        order = wait_for("a launch", lambda: [call for call in self.calls("launch") if call["pool"] == pool])[-1]
        return self.worker(pool, order["join_token"], *order["worker_arguments"])


def command_pool(name: str, settings: str) -> str:
    program = [sys.executable, "-S", str(HERE / "provider.py")]
    programs = "".join(f"command.{call} = {json.dumps([*program, call])}\n" for call in ("launch", "list", "terminate"))
    return f'[pools.{name}]\nprovider = "command"\nmemory = "256 MiB"\nthreads = 1\n{settings}\n{programs}'


@dataclass
class Reply:
    status: int
    headers: HTTPMessage
    text: str

    def json(self) -> Any:
        assert self.status == 200, self.text
        return json.loads(self.text)


class Gateway:
    def __init__(self, project: Project, *arguments: str, name: str = "gateway", until: str = "ready") -> None:
        self.project, self.log_file, self.key = project, project.folder / f"{name}.log", ""
        self.process = project.start(f"{name}.log", "serve", "--listen", "127.0.0.1:0", "--data-dir", name, *arguments)
        # A clean stop ends its `process` workers too.
        project.callback(self.stop)
        self.logged(until)
        self.url = (project.folder / name / "gateway.lock").read_text()

    def stop(self) -> None:
        for _ in range(2):
            self.process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def logged(self, message: str, *fields: str) -> Any:
        def find() -> list[Any]:
            assert self.process.poll() is None, self.log_file.read_text()
            return [line for line in json_lines(self.log_file) if line["message"] == message and {*fields} <= {*line}]

        return wait_for(f"the log line `{message}` {fields}", find)[-1]

    def send(self, route: str, body: Any = None, headers: dict[str, str] | None = None) -> HTTPConnection:
        method, path = route.split()
        key = ADMIN_KEY if path.startswith(("/admin", "/metrics")) else self.key
        usual = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=LIMIT_SECONDS)
        self.project.callback(connection.close)
        text = body if body is None or isinstance(body, str) else json.dumps(body)
        connection.request(method, path, text, usual | (headers or {}))
        return connection

    def ask(self, route: str, body: Any = None, headers: dict[str, str] | None = None) -> Reply:
        connection = self.send(route, body, headers)
        response: HTTPResponse = connection.getresponse()
        reply = Reply(response.status, response.headers, response.read().decode())
        connection.close()
        return reply

    def get(self, path: str) -> Any:
        return self.ask(f"GET {path}").json()

    def find(self, part: str, route: str = "/admin/status", **fields: Any) -> Any:
        """Waits for an entry with these fields, in one of the status's lists."""
        return wait_for(
            f"{fields} in `{part}` of {route}",
            lambda: [entry for entry in self.get(route)[part] if fields.items() <= entry.items()],
        )[0]

    def upload(self, lines: list[Any]) -> Reply:
        part = '--cut\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n{}\r\n'.format
        content = "".join(json.dumps(line) + "\n" for line in lines)
        form = part("purpose", "", "batch") + part("file", '; filename="lines.jsonl"', content) + "--cut--\r\n"
        return self.ask("POST /v1/files", form, {"content-type": "multipart/form-data; boundary=cut"})

    def batch(self, *bodies: Any, url: str = "/v1/chat/completions") -> Reply:
        lines = [
            {"custom_id": f"line-{n}", "method": "POST", "url": url, "body": body} for n, body in enumerate(bodies)
        ]
        order = {"endpoint": "/v1/chat/completions", "completion_window": "7d", "metadata": {"job": "nightly"}}
        return self.ask("POST /v1/batches", {"input_file_id": self.upload(lines).json()["id"], **order})

    def batch_when(self, batch: Reply, status: str) -> Any:
        return self.find("data", "/v1/batches", id=batch.json()["id"], status=status)


def chat(model: str, text: str = "Hello", /, **fields: Any) -> dict[str, Any]:
    return {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 4, **fields}


class Mock:
    """An upstream, a collector of traces and a webhook. A request that says `wait` is held until `gate` is set."""

    def __init__(self, project: Project) -> None:
        self.posts: list[tuple[str, bytes]] = []
        self.gate = threading.Event()
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self.reply(200, "application/json", '{"object": "list", "data": []}')

            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["content-length"]))
                mock.posts.append((self.path, body))
                if self.path == "/v1/chat/completions":
                    if b'"wait"' in body:
                        mock.gate.wait(LIMIT_SECONDS)
                    self.reply(200, *completion(json.loads(body)))
                else:
                    self.reply(503 if self.path.startswith("/down") else 200, "text/plain", "")

            def reply(self, status: int, content_type: str, text: str) -> None:
                with suppress(ConnectionError):
                    self.send_response(status)
                    self.send_header("content-type", content_type)
                    self.send_header("content-length", str(len(text)))
                    self.end_headers()
                    self.wfile.write(text.encode())

            def log_message(self, format: str, *args: Any) -> None:
                pass

        server = project.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        project.callback(server.shutdown)
        project.callback(self.gate.set)
        self.url = f"http://127.0.0.1:{server.server_port}"

    def bodies(self, path: str) -> list[bytes]:
        return [body for posted_to, body in self.posts if posted_to == path]

    def wait_until_holding(self, requests: int) -> None:
        wait_for("held requests", lambda: sum(b'"wait"' in body for _, body in self.posts) >= requests)


def completion(request: dict[str, Any]) -> tuple[str, str]:
    message: dict[str, Any] = {"role": "assistant", "content": "Hi."}
    if "tools" in request:
        call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        message |= {"reasoning_content": "Hm.", "tool_calls": [call]}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tools" in request else "stop"}
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    whole = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "theirs", "usage": usage}
    if not request.get("stream"):
        return "application/json", json.dumps(whole | {"choices": [choice | {"message": message}]})
    chunk = whole | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    return "text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


class Postgres:
    def __init__(self, project: Project) -> None:
        found = subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True, check=True)
        self.programs = Path(found.stdout.strip())
        self.folder = project.enter_context(tempfile.TemporaryDirectory())
        # It will not run as root.
        self.user = os.getuid() or NOBODY
        os.chown(self.folder, self.user, -1)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.url = f"postgres://aloft@127.0.0.1:{self.port}/postgres"
        self.run("initdb", "--username=aloft", "--auth=trust", "--encoding=UTF8", "--no-sync")
        project.callback(self.stop)
        self.start()

    def start(self) -> None:
        self.run("pg_ctl", "start", "--log=log", "-o", f"-p {self.port} -h 127.0.0.1 -k '' -F")

    def stop(self) -> None:
        if Path(self.folder, "data", "postmaster.pid").exists():
            self.run("pg_ctl", "stop", "--mode=fast")

    def execute(self, script: str) -> str:
        return self.run("psql", "--no-psqlrc", "-qAt", "--set=ON_ERROR_STOP=1", self.url, script=script)

    def rows(self, query: str) -> Any:
        return json.loads(self.execute(f"SELECT coalesce(json_agg(found), '[]') FROM ({query}) AS found"))

    def run(self, program: str, *arguments: str, script: str = "") -> str:
        done = subprocess.run(
            [self.programs / program, *arguments],
            input=script,
            cwd=self.folder,
            env={"PGDATA": "data"},
            user=self.user,
            capture_output=True,
            text=True,
            timeout=LIMIT_SECONDS,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def write_json(folder: Path, **files: Any) -> None:
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def write_decoder(folder: Path, width: int) -> None:
    """A Llama over bytes that says "a" for ever, so that its replies have the same shape on any kernels."""
    folder.mkdir()
    stand_ins = map(chr, range(256, 512))
    letters = [chr(byte) if 32 < byte < 127 or 160 < byte != 173 else next(stand_ins) for byte in range(256)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["normalized", "single_word", "lstrip", "rstrip"], False)
    template = "{{ tools | tojson if tools }}{% for message in messages %}{{ message.content }}</s>{% endfor %}"
    write_json(
        folder,
        config={
            "model_type": "llama",
            "vocab_size": 257,
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "num_hidden_layers": 1,
            "num_attention_heads": width // 32,
            "max_position_embeddings": 4096,
            "eos_token_id": 256,
        },
        tokenizer={
            "added_tokens": [{"id": 256, "content": "</s>", "special": True, **flags}],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {letter: id for id, letter in enumerate(letters)}, "merges": []},
        },
        tokenizer_config={"chat_template": template, "eos_token": "</s>"},
    )
    layer = {f"self_attn.{name}_proj": [width, width] for name in "qkvo"}
    layer |= {"mlp.gate_proj": [4 * width, width], "mlp.up_proj": [4 * width, width]}
    layer |= {"mlp.down_proj": [width, 4 * width], "input_layernorm": [width], "post_attention_layernorm": [width]}
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": [257, width], "model.norm": [width], "lm_head": [257, width]}
    header, data = {}, b""
    for name, shape in shapes.items():
        values = struct.pack("<f", 1 if len(shape) == 1 else 1 / width) * math.prod(shape)
        if name == "lm_head":
            values = b"".join(struct.pack("<f", 40 / width * (token == ord("a"))) * width for token in range(257))
        header[f"{name}.weight"] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [len(data), len(data) + len(values)],
        }
        data += values
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_encoder(folder: Path, fixture: str) -> None:
    shutil.copytree(HERE.parent / "fixtures" / "models" / fixture, folder)
    model = {"type": "WordLevel", "vocab": {"[CLS]": 0, "[UNK]": 1, "[SEP]": 2, "cat": 3}, "unk_token": "[UNK]"}
    ends = {"type": "BertProcessing", "cls": ["[CLS]", 0], "sep": ["[SEP]", 2]}
    write_json(
        folder,
        tokenizer={
            "pre_tokenizer": {"type": "Whitespace"},
            "post_processor": ends,
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": model,
        },
    )
