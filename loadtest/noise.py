"""What a bad neighbour can send within its limits, and the slow upstream that some of it goes to."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from gateway import Gateway

CHAT, NEARLY_4_MIB = "/v1/chat/completions", 4_000_000
# Each kind of noise is sent again after this long, and nothing is sent after the limit.
ROUND_SECONDS, LIMIT_SECONDS = 10, 600


class Upstream(BaseHTTPRequestHandler):
    """Streams 100 MB to a request for a stream, and keeps any other request waiting."""

    def do_POST(self) -> None:
        is_stream = b'"stream":true' in self.rfile.read(int(self.headers["content-length"]))[-200:]
        if not is_stream:
            return time.sleep(ROUND_SECONDS)
        chunk = json.dumps({"choices": [{"index": 0, "delta": {"content": "w" * 10_000}}]})
        with suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
            for _ in range(10_000):
                self.wfile.write(f"data: {chunk}\n\n".encode())


class Noise:
    def __init__(self, gateway: Gateway, keys: dict[str, str]) -> None:
        self.gateway, self.keys = gateway, keys

    def run(self, upstream_port: int) -> None:
        # Real neighbours run on other machines, and not on the gateway's cores.
        os.nice(19)
        upstream = ThreadingHTTPServer(("127.0.0.1", upstream_port), Upstream)
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        self.start_batch()
        for kind, pause in self.kinds():
            threading.Thread(target=repeat, args=(kind, pause), daemon=True).start()
        time.sleep(LIMIT_SECONDS)

    def kinds(self) -> list[tuple[Callable[[], object], float]]:
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * NEARLY_4_MIB}}
        properties = {f"p{number}": {"type": "integer"} for number in range(4_500)}
        schema = {"name": "wide", "schema": {"type": "object", "properties": properties}}
        wide = chat("m", n=128, max_tokens=16, response_format={"type": "json_schema", "json_schema": schema})
        commas = {"model": "embed", "input": "," * NEARLY_4_MIB, "truncate": True}
        rerank = {"model": "rerank", "query": "," * 16_000, "documents": ["a"] * 1_024, "truncate": True}
        ids = {"model": "up", "prompt": [100] * (NEARLY_4_MIB // 5)}
        return [
            (lambda: self.post("trickle", "/v1/embeddings", {"model": "embed", "input": uuid.uuid4().hex[:4]}), 0.1),
            (self.unread("compute", CHAT, wide, 1), 0),
            (self.unread("compute", "/v1/embeddings", commas, 1), 0),
            (self.unread("compute", "/v1/rerank", rerank, 1, seconds=0.05), 1),
            (self.unread("large", CHAT, chat("up", messages=[{"role": "user", "content": [image]}]), 100), 0),
            (self.unread("large", "/v1/completions", ids, 8), 0),
            (self.unread("compute", CHAT, chat("up", stream=True), 10), 0),
            (self.unread("stalled", CHAT, {}, 64, length=NEARLY_4_MIB), 0),
            (self.unread("stalled", "/v1/files", {}, 64, length=NEARLY_4_MIB), 0),
            (self.chain_responses, ROUND_SECONDS),
            (lambda: self.post("trickle", CHAT, chat("none", metadata={"session": uuid.uuid4().hex})), 0.01),
            (lambda: self.post("stored", CHAT, chat("none", metadata=long_tags())), 0.01),
            (lambda: self.gateway.command("cost", "--by", "tag:session"), ROUND_SECONDS),
        ]

    def post(self, workload: str, path: str, body: dict[str, Any]) -> Any:
        return self.gateway.post(path, body, self.keys[workload])

    def unread(
        self,
        workload: str,
        path: str,
        body: dict[str, Any],
        count: int,
        length: int = 0,
        seconds: float = ROUND_SECONDS,
    ) -> Callable[[], None]:
        """Sends a request on `count` connections, reads nothing, and hangs up. With a `length`, the body stalls."""
        host, port = self.gateway.address.rsplit(":", 1)
        text = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nhost: aloft\r\nauthorization: Bearer {self.keys[workload]}\r\n"
        head += f"content-type: multipart/form-data; boundary=b\r\ncontent-length: {length or len(text)}\r\n\r\n"
        request = (head + text).encode()

        def send() -> None:
            connections = [socket.create_connection((host, int(port))) for _ in range(count)]
            for connection in connections:
                with suppress(OSError):
                    connection.sendall(request)
            time.sleep(seconds)
            for connection in connections:
                connection.close()

        return send

    def chain_responses(self) -> None:
        previous = None
        for zeros in [1_300_000] * 4 + [0] * 2:
            item = {"role": "user", "content": "hi", "unknown": [0] * zeros}
            turn = {"model": "m", "input": [item], "max_output_tokens": 16, "previous_response_id": previous}
            with suppress(OSError):
                previous = self.post("stored", "/v1/responses", turn)["id"]

    def start_batch(self) -> None:
        bodies = (chat("m", max_tokens=64, temperature=1) for _ in range(2_000))
        lines = (
            json.dumps({"custom_id": str(number), "method": "POST", "url": CHAT, "body": body})
            for number, body in enumerate(bodies)
        )
        part = '--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
        form = part % ("purpose", "batch") + part % ("file", "\n".join(lines)) + "--b--\r\n"
        headers = {"Authorization": f"Bearer {self.keys['compute']}", "Content-Type": "multipart/form-data; boundary=b"}
        order = {"input_file_id": self.gateway.send("POST", "/v1/files", form, headers)["id"], "endpoint": CHAT}
        self.post("compute", "/v1/batches", order | {"completion_window": "24h"})


def chat(model: str, **fields: Any) -> dict[str, Any]:
    return {"model": model, "messages": [{"role": "user", "content": "Tell me a story."}]} | fields


def long_tags() -> dict[str, str]:
    return {f"key{number}": uuid.uuid4().hex * 16 for number in range(32)}


def repeat(kind: Callable[[], object], pause: float) -> None:
    while True:
        with suppress(OSError, HTTPException):
            kind()
        time.sleep(pause)
