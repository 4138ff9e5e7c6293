import asyncio
import json
import os
import shutil
import ssl
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import openai
from conftest import run, serving, wait_until

EXAMPLE = Path(__file__).parents[2] / "deploy" / "command"


def ask(base_url):
    client = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.with_raw_response.create(model="chat", messages=messages, temperature=0)
    assert "Paris" in reply.parse().choices[0].message.content
    return reply.headers["x-aloft-worker"]


def test_the_example_provider_scales_from_zero_and_back(tmp_path):
    shutil.copy(EXAMPLE / "provider.py", tmp_path)
    (tmp_path / "models.toml").write_text((EXAMPLE / "models.toml").read_text().replace('"30s"', '"1s"'))
    with serving(tmp_path) as base_url:
        assert ask(base_url).startswith("cloud-")
        wait_until(lambda: not json.loads(run(tmp_path, "audit", "--json"))["machines"])
    assert not list((tmp_path / "machines").glob("*.json"))


@contextmanager
def tls_proxy(folder, port):
    """Yields its own port. Its certificate, for localhost, is cert.pem in `folder`."""
    extensions = ["-addext", "subjectAltName=DNS:localhost", "-addext", "basicConstraints=critical,CA:FALSE"]
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost", *extensions]
    subprocess.run([*request, "-keyout", "key.pem", "-out", "cert.pem"], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")

    async def pipe(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.close()

    async def relay(reader, writer):
        from_gateway, to_gateway = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pipe(reader, to_gateway), pipe(from_gateway, writer), return_exceptions=True)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield server.sockets[0].getsockname()[1]
    loop.call_soon_threadsafe(server.close)


def test_a_worker_joins_over_wss_only_if_it_trusts_the_certificate(tmp_path):
    registry = '[models.chat]\nsource = "HuggingFaceTB/SmolLM2-135M-Instruct"\n[pools.rack]\nprovider = "manual"'
    (tmp_path / "models.toml").write_text(registry)
    with serving(tmp_path) as base_url, tls_proxy(tmp_path, urlsplit(base_url).port) as port:
        environment = os.environ | {"ALOFT_JOIN_TOKEN": run(tmp_path, "keys", "create", "--pool", "rack")}
        command = [os.environ["ALOFT_BINARY"], "worker", "--join", f"wss://localhost:{port}", "--pool", "rack"]
        wary = subprocess.run([*command, "--orphan-timeout", "1s"], env=environment, capture_output=True, text=True)
        assert wary.returncode == 1 and "certificate" in wary.stderr

        with subprocess.Popen(command, env=environment | {"SSL_CERT_FILE": str(tmp_path / "cert.pem")}) as worker:
            try:
                assert ask(base_url).startswith("rack-")
            finally:
                worker.terminate()
        assert worker.returncode == 0
