"""The images, with this build's binary in them, on a base that debootstrap makes. They need no registry."""

import json
import os
import shutil
import signal
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, ask, free_port, output, run, wait_until
from huggingface_hub import snapshot_download

pytestmark = pytest.mark.cluster

DOCKER = ROOT / "docker"
# All that the test has of vLLM's image. It leaves an orphan, says how it was started, and never becomes ready.
STAND_IN_PYTHON = """#!/bin/sh
orphan=$(sleep 600 >/dev/null & echo $!)
echo "$(id -u) $orphan $*" >"$HOME/started"
exec sleep 600
"""


@pytest.fixture
def buildah(tmp_path):
    storage = ["--root", tmp_path / "images", "--runroot", tmp_path / "run", "--storage-driver", "vfs"]
    yield ["env", "BUILDAH_ISOLATION=chroot", "buildah", *storage]
    shutil.rmtree(tmp_path / "images")


def build(buildah, folder, device):
    """Returns the image's config, and a container of it that has a model in ./chat."""
    python = folder / "python3"
    python.write_text(STAND_IN_PYTHON)
    python.chmod(0o755)
    for name, parent, source, target in [
        ("base", "scratch", os.environ["ALOFT_BASE_SYSTEM"], "/"),
        ("binary", "scratch", os.environ["ALOFT_BINARY"], "/aloft"),
        ("vllm", "localhost/base", python, "/usr/local/bin/python3"),
    ]:
        container = output(*buildah, "from", parent).strip()
        output(*buildah, "copy", container, source, target)
        output(*buildah, "commit", "--rm", container, name)
    arguments = [f"--build-arg={name}=localhost/base" for name in ["RUST", "DEBIAN", "CUDA_TOOLKIT", "CUDA_RUNTIME"]]
    arguments += ["--build-arg=VLLM=localhost/vllm", "--build-arg=BINARY=localhost/binary"]
    arguments += [f"--build-arg=DEVICE={device}", "--file", DOCKER / "Dockerfile", "--tag=aloft"]
    output(*buildah, "build", "--format=docker", "--pull=false", *arguments, ROOT)
    config = json.loads(output(*buildah, "inspect", "--type=image", "aloft"))["Docker"]["config"]

    model = folder / "model"
    shutil.copytree(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]), model
    )
    container = output(*buildah, "from", "--name", uuid.uuid4().hex, "aloft").strip()
    output(*buildah, "copy", "--chmod=755", container, model, "/var/lib/aloft/chat")
    return config, container


@contextmanager
def started(inside, *command):
    """It must exit 0 on SIGTERM."""
    # The shell's pid becomes the command's, and a chroot shares its pids with the test.
    shell = ["sh", "-c", 'echo $$; exec "$@"', "sh"]
    with subprocess.Popen([*inside, *shell, *command], stdout=subprocess.PIPE, text=True) as process:
        pid = int(process.stdout.readline())
        try:
            yield pid
        finally:
            os.kill(pid, signal.SIGTERM)
    assert process.returncode == 0


def test_the_image_answers_a_chat_request_as_a_plain_user(buildah, tmp_path):
    (config, container), port = build(buildah, tmp_path, "cpu"), free_port()
    inside = [*buildah, "run", container, "--"]
    health_check = [*inside, *config["Healthcheck"]["Test"][1:]]
    assert (
        output(*inside, "id", "-u") == "10001\n" and subprocess.run(health_check, capture_output=True).returncode == 1
    )
    assert (config["Entrypoint"], config["Cmd"][0]) == (["aloft"], "serve")

    with started(inside, *config["Entrypoint"], "serve", "--model", "./chat", "--listen", str(port), "--require-keys"):
        wait_until(lambda: subprocess.run(health_check, capture_output=True).returncode == 0)
        ask(
            f"http://127.0.0.1:{port}/v1",
            output(*inside, "aloft", "keys", "create", "default").strip(),
            model="./chat",
        )


def test_the_vllm_image_starts_its_engine_as_a_plain_user_and_reaps_its_orphans(buildah, tmp_path):
    config, container = build(buildah, tmp_path, "vllm")
    inside = [*buildah, "run", container, "--"]
    (tmp_path / "models.toml").write_text('[models.chat]\nsource = "./chat"\nengine = "vllm"\n')
    output(*buildah, "copy", "--chmod=644", container, tmp_path / "models.toml", "/var/lib/aloft/models.toml")
    assert config["Cmd"][0] == "serve"

    with started(inside, *config["Entrypoint"], "serve", "--listen", str(free_port())) as init:
        said = wait_until(lambda: subprocess.run([*inside, "cat", "started"], capture_output=True, text=True).stdout)
        user, orphan, *arguments = said.split()
        assert user == "10001" and arguments[:2] == ["-m", "vllm.entrypoints.openai.api_server"]
        status = Path("/proc", orphan, "status")
        assert f"PPid:\t{init}\n" in status.read_text()
        os.kill(int(orphan), signal.SIGKILL)
        wait_until(lambda: not status.exists())


def test_the_compose_file_and_what_it_mounts_are_valid(tmp_path):
    for folder in ("docker", "deploy/monitoring"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    output(tmp_path / "docker" / "make-secrets")
    services = yaml.safe_load(output("docker-compose", "config", cwd=tmp_path / "docker"))["services"]
    mounts = [
        volume["source"] for service in services.values() for volume in service["volumes"] if volume["type"] == "bind"
    ]
    assert [name for name, service in services.items() if "build" in service] == ["gateway"]
    assert mounts and all(Path(source).exists() for source in mounts)
    assert "is valid" in run(tmp_path / "docker" / "config", "check")
    output("promtool", "check", "config", "--syntax-only", DOCKER / "prometheus.yaml")
