import http.client
import os
import select
import socket
import socketserver
import subprocess
import threading
from urllib.parse import urlsplit

import pytest
import requests
from conftest import CHAT, LIMIT_SECONDS, ask, output, ready_workers, run, running, serving, wait_until

TLS = '[server]\ntls = { certificate = "cert.pem", key = "key.pem" }\n'
MANUAL_POOL = '[pools.rack]\nprovider = "manual"\n'


def certify(folder):
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=aloft", *extensions]
    output(*request, "-keyout", "key.pem", "-out", "cert.pem", cwd=folder)


@pytest.fixture
def secure_url(tmp_path, request):
    (tmp_path / "models.toml").write_text(CHAT + TLS + getattr(request, "param", MANUAL_POOL))
    certify(tmp_path)
    with serving(tmp_path) as base_url:
        assert base_url.startswith("https://")
        yield base_url


def test_a_worker_joins_over_wss_only_if_it_trusts_the_certificate(tmp_path, secure_url, monkeypatch):
    monkeypatch.setenv("ALOFT_JOIN_TOKEN", run(tmp_path, "keys", "create", "--pool", "rack"))
    command = [os.environ["ALOFT_BINARY"], "worker", "--join", secure_url, "--pool", "rack"]
    wary = subprocess.run([*command, "--orphan-timeout", "1s"], capture_output=True, text=True)
    assert wary.returncode == 1 and "certificate" in wary.stderr

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    monkeypatch.setenv("ALOFT_HEALTH_FILE", str(tmp_path / "health"))
    assert subprocess.run([command[0], "health"], capture_output=True).returncode == 1
    with running(*command) as worker:
        wait_until(lambda: ready_workers(tmp_path))
        assert ask(secure_url).startswith("rack-") and run(tmp_path, "health") == "worker\n"
        worker.terminate()
        assert worker.wait() == 0


def test_a_renewed_certificate_is_taken_up_and_a_broken_one_is_not(tmp_path, secure_url):
    def is_trusted():
        try:
            return requests.get(f"{secure_url}/models", verify=tmp_path / "cert.pem").ok
        except requests.exceptions.SSLError:
            return False

    certify(tmp_path)
    wait_until(is_trusted)
    (tmp_path / "key.pem").write_text("half a key")
    wait_until(lambda: "keeping the certificate" in (tmp_path / "log").read_text())
    assert is_trusted()


def test_only_the_gateways_own_address_may_speak_plain_http(secure_url):
    def status(source):
        connection = http.client.HTTPConnection(urlsplit(secure_url).netloc, source_address=(source, 0))
        connection.request("GET", "/health")
        return connection.getresponse().status

    assert [status("127.0.0.1"), status("127.0.0.2")] == [200, 400]


class Tunnel(socketserver.BaseRequestHandler):
    """An HTTP proxy that notes each CONNECT."""

    def handle(self):
        head = self.request.recv(4096).decode()
        self.server.heads.append(head.lower())
        with socket.create_connection(("127.0.0.1", int(head.split()[1].split(":")[1]))) as server:
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {self.request: server, server: self.request}
            while data := (source := select.select(list(peers), [], [])[0][0]).recv(65536):
                peers[source].sendall(data)


@pytest.mark.parametrize("secure_url", ["[pools.local]"], indirect=True)
def test_an_https_upstream_must_be_trusted_and_is_reached_through_the_proxy(tmp_path, secure_url, monkeypatch):
    front = tmp_path / "front"
    front.mkdir()
    (front / "models.toml").write_text(f'[models.chat]\nupstream = "{secure_url}"')
    for name in ["NO_PROXY", "no_proxy", "HTTPS_PROXY", "https_proxy"]:
        monkeypatch.delenv(name, raising=False)

    def answer():
        with serving(front) as base_url:
            body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
            return requests.post(f"{base_url}/chat/completions", json=body, timeout=LIMIT_SECONDS)

    assert "certificate" in answer().json()["error"]["message"]
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    assert answer().ok
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.heads, proxy.daemon_threads = [], True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("HTTPS_PROXY", f"http://a:b@127.0.0.1:{proxy.server_address[1]}")
        assert answer().ok
        proxy.shutdown()
    assert "proxy-authorization: basic ytpi" in proxy.heads[0]
