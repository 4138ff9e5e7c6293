"""The image, with this build's binary in it, on a base that debootstrap makes. It needs no registry."""

import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, ask, free_port, output, run, wait_until
from huggingface_hub import snapshot_download

pytestmark = pytest.mark.cluster

DOCKER = ROOT / "docker"


@pytest.fixture
def buildah(tmp_path):
    storage = ["--root", tmp_path / "images", "--runroot", tmp_path / "run", "--storage-driver", "vfs"]
    yield ["env", "BUILDAH_ISOLATION=chroot", "buildah", *storage]
    shutil.rmtree(tmp_path / "images")


def test_the_image_answers_a_chat_request_as_a_plain_user(buildah, tmp_path):
    for name, source, target in [
        ("base", os.environ["ALOFT_BASE_SYSTEM"], "/"),
        ("binary", os.environ["ALOFT_BINARY"], "/aloft"),
    ]:
        container = output(*buildah, "from", "scratch").strip()
        output(*buildah, "copy", container, source, target)
        output(*buildah, "commit", "--rm", container, name)
    arguments = [f"--build-arg={name}=localhost/base" for name in ["RUST", "DEBIAN", "CUDA_TOOLKIT", "CUDA_RUNTIME"]]
    arguments += ["--build-arg=DEVICE=cpu", "--build-arg=BINARY=localhost/binary"]
    output(
        *buildah,
        "build",
        "--format=docker",
        "--pull=false",
        *arguments,
        "--file",
        DOCKER / "Dockerfile",
        "--tag=aloft",
        ROOT,
    )
    config = json.loads(output(*buildah, "inspect", "--type=image", "aloft"))["Docker"]["config"]

    model = tmp_path / "model"
    shutil.copytree(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]), model
    )
    container, port = output(*buildah, "from", "--name", uuid.uuid4().hex, "aloft").strip(), free_port()
    output(*buildah, "copy", "--chmod=755", container, model, "/var/lib/aloft/chat")
    inside = [*buildah, "run", container, "--"]
    health_check = [*inside, *config["Healthcheck"]["Test"][1:]]
    assert (
        output(*inside, "id", "-u") == "10001\n" and subprocess.run(health_check, capture_output=True).returncode == 1
    )

    # The shell's pid becomes the gateway's, and a chroot shares its pids with the test.
    serve = [
        "sh",
        "-c",
        'echo $$; exec "$@"',
        "sh",
        *config["Entrypoint"],
        "serve",
        "--model",
        "./chat",
        "--listen",
        str(port),
        "--require-keys",
    ]
    with subprocess.Popen([*inside, *serve], stdout=subprocess.PIPE, text=True) as gateway:
        pid = int(gateway.stdout.readline())
        try:
            wait_until(lambda: subprocess.run(health_check, capture_output=True).returncode == 0)
            ask(
                f"http://127.0.0.1:{port}/v1",
                output(*inside, "aloft", "keys", "create", "default").strip(),
                model="./chat",
            )
        finally:
            os.kill(pid, 15)
    assert gateway.returncode == 0


def test_the_compose_file_and_what_it_mounts_are_valid(tmp_path):
    for folder in ("docker", "deploy/monitoring"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    output(tmp_path / "docker" / "make-secrets")
    services = yaml.safe_load(output("docker-compose", "config", cwd=tmp_path / "docker"))["services"]
    mounts = [
        volume["source"] for service in services.values() for volume in service["volumes"] if volume["type"] == "bind"
    ]
    assert mounts and all(Path(source).exists() for source in mounts)
    assert "is valid" in run(tmp_path / "docker" / "config", "check")
    output("promtool", "check", "config", "--syntax-only", DOCKER / "prometheus.yaml")
