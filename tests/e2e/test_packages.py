"""The tarball and the wheel, with this build's binary in them, where there is no checkout and no compiler."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from conftest import CHAT, LIMIT_SECONDS, ROOT, ask, output, serving
from wheel.wheelfile import WheelFile

SCRIPT = [sys.executable, ROOT / "deploy" / "package.py"]
VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
LICENSES = {"LICENSE", "LICENSE-Chart.js.md"}


def pack(out, *arguments, **options):
    """Returns the tarball, the wheel and the sums."""
    printed = output(*SCRIPT, "--out", out, "--level=1", *arguments, timeout=LIMIT_SECONDS, **options)
    return [Path(line) for line in printed.splitlines()]


def only(folder):
    """An environment with nothing else on the PATH. The rest says where models are cached, and whom to trust."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("ALOFT_", "CARGO", "LD_"))}
    return kept | {"PATH": str(folder)}


def stand_in(folder, *flags, version=VERSION):
    """A program that packs at once."""
    source = f'#include <stdio.h>\nint main(void) {{ puts("aloft {version}"); }}'
    output("cc", "-o", folder / "program", "-xc", "-", *flags, input=source, cwd=folder)
    return folder / "program"


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("dist"), "--binary", os.environ["ALOFT_BINARY"])


def test_the_wheel_installs_and_serves_from_a_worker_process(packages, tmp_path):
    venv = tmp_path / "venv"
    output(sys.executable, "-m", "venv", "--without-pip", venv)
    options = {"cwd": tmp_path, "env": only(venv / "bin"), "timeout": LIMIT_SECONDS}
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", venv / "bin" / "python"]
    output(*pip, "install", "--no-index", packages[1], **options)

    unconfigured = subprocess.run(["aloft", "serve"], capture_output=True, text=True, **options)
    assert unconfigured.returncode == 1 and "aloft serve --model" in unconfigured.stderr
    assert (venv / "share/aloft/models.toml").read_text() == (ROOT / "models.toml").read_text()
    assert {path.name for path in venv.glob("lib/*/site-packages/aloft-*/licenses/*")} == LICENSES

    pool = '[pools.beside]\nprovider = "process"\nmin_machines = 1\nmax_machines = 1\nmemory = "1 GiB"\n'
    (tmp_path / "models.toml").write_text(CHAT + pool)
    with serving(tmp_path, program="aloft", env=options["env"], is_gentle=True) as base_url:
        assert ask(base_url).startswith("beside-")

    output(*pip, "uninstall", "--yes", "aloft", **options)
    assert not [path for path in venv.rglob("*") if path.is_file() and "aloft" in str(path.relative_to(venv))]


def test_the_tarball_unpacks_and_serves_its_own_registry(packages, tmp_path):
    output("tar", "-xzf", packages[0], cwd=tmp_path)
    [folder] = tmp_path.iterdir()
    assert {path.name for path in folder.iterdir()} == {"aloft", "models.toml", "README.md", "docs", *LICENSES}
    # The model that the other tests have downloaded.
    (registry := folder / "models.toml").write_text(registry.read_text().replace("SmolLM2-360M", "SmolLM2-135M"))
    with serving(folder, program="./aloft", env=only(folder)) as base_url:
        ask(base_url)


def test_the_record_and_the_platform_tag_are_true(packages):
    with WheelFile(packages[1]) as wheel:
        # Each read is checked against RECORD.
        assert all(wheel.read(name) for name in wheel.namelist())
    audit = json.loads(output(sys.executable, "-m", "auditwheel", "show", "--json", packages[1]))
    needed = [name for names in audit["versioned_symbols"].values() for name in names if name.startswith("GLIBC_2.")]
    minor = max(int(name.split(".")[1]) for name in needed)
    assert audit["overall_tag"].startswith("manylinux_")
    assert packages[1].name.endswith(f"-py3-none-manylinux_2_{minor}_{os.uname().machine}.whl")


def test_the_same_program_packs_to_the_same_bytes(tmp_path):
    program = stand_in(tmp_path)
    first = pack(tmp_path / "first", "--binary", program)
    os.utime(program, (1e9, 1e9))
    second = pack("second", "--binary", "program", cwd=tmp_path, umask=0o077, env=os.environ | {"TZ": "Asia/Tokyo"})
    assert [path.read_bytes() for path in first] == [path.read_bytes() for path in second]


def test_a_cuda_build_has_its_own_name_and_is_not_manylinux(tmp_path):
    out = tmp_path / "dist"
    pack(out, "--binary", stand_in(tmp_path))
    # It links a driver that the loader cannot find, as on a machine that only builds.
    output("cc", "-shared", "-o", "libcuda-absent.so", "-xc", "-", input="int driver;", cwd=tmp_path)
    program = stand_in(tmp_path, "-L.", "-Wl,--no-as-needed", "-lcuda-absent")
    message = json.dumps({"target": {"name": "aloft"}, "executable": str(program)})
    (tmp_path / "cargo").write_text(f"#!/bin/sh\necho \"$@\" >'{tmp_path}/arguments'\necho '{message}'\n")
    (tmp_path / "cargo").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_COMPUTE_CAP": "90"}

    built = pack(out, "--features", "cuda", env=environment)
    assert (tmp_path / "arguments").read_text().startswith("build --locked --profile dist -p aloft --features cuda ")
    assert built[0].name.endswith(f"+cuda.sm90-linux-{os.uname().machine}.tar.gz")
    assert built[1].name.endswith(f"+cuda.sm90-py3-none-linux_{os.uname().machine}.whl")
    assert pack(out, "--binary", program, env=environment) == built
    assert output("sha256sum", "--check", "SHA256SUMS", cwd=out).count(": OK") == 4


def test_what_is_not_this_version_of_aloft_is_refused(tmp_path):
    for binary in [tmp_path / "absent", ROOT / "README.md", stand_in(tmp_path, version="0.0.0")]:
        command = [*SCRIPT, "--out", tmp_path / "dist", "--binary", binary]
        done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_SECONDS)
        assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith("error: ")
    assert not list(tmp_path.glob("dist/*"))
