"""Measures the gateway's peak memory with 10,000 open streams from an upstream, each of which gets a chunk a second.

    python loadtest/streams.py target/release/aloft

Everything is on loopback, and it takes about a minute. The gateway needs two open files for each stream, so a low
limit on those means fewer streams.
"""

import asyncio
import json
import resource
import socket

from gateway import Gateway, serving

FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
STREAMS = min(10_000, FILE_LIMIT // 2 - 50)
OPENED_PER_SECOND, CHUNKS = 1_000, 40
BODY = json.dumps({"model": "m", "stream": True, "messages": [{"role": "user", "content": "Tell me a story."}]})


def chunk(finish_reason: str | None) -> bytes:
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": finish_reason}
    data = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    return f"data: {json.dumps(data)}\n\n".encode()


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await reader.read(1 << 16)
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n")
    for data in [chunk(None)] * CHUNKS + [chunk("stop") + b"data: [DONE]\n\n"]:
        await asyncio.sleep(1)
        writer.write(data)
    writer.close()


async def ask(gateway: Gateway, key: str, number: int) -> bool:
    await asyncio.sleep(number / OPENED_PER_SECOND)
    reader, writer = await asyncio.open_connection(*gateway.address.split(":"))
    headers = f"host: localhost\r\nauthorization: Bearer {key}\r\nconnection: close\r\ncontent-length: {len(BODY)}"
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n{BODY}".encode())
    reply = await reader.read()
    writer.close()
    return reply.count(b" word") == CHUNKS + 1 and b"[DONE]" in reply


async def measure(gateway: Gateway, listener: socket.socket) -> None:
    key = gateway.command("keys", "create", "default").strip()
    async with await asyncio.start_server(answer, sock=listener, backlog=4096), asyncio.timeout(300):
        whole = sum(await asyncio.gather(*(ask(gateway, key, number) for number in range(STREAMS))))
    print(f"{whole:,} of {STREAMS:,} streams arrived whole. The gateway's peak was {gateway.peak_mib():.0f} MiB.")


def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    with serving(f'[models.m]\nupstream = "http://127.0.0.1:{listener.getsockname()[1]}/v1"', __doc__) as gateway:
        resource.setrlimit(resource.RLIMIT_NOFILE, (FILE_LIMIT, FILE_LIMIT))
        asyncio.run(measure(gateway, listener))


if __name__ == "__main__":
    main()
