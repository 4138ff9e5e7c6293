#!/usr/bin/env python3
"""Builds aloft, and packs it as a tarball and as a Python wheel. It needs binutils, and no Python package."""

import argparse
import base64
import gzip
import hashlib
import io
import json
import os
import re
import stat
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
import zipfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# The dashboard's Chart.js is inside the program.
LICENSES = {"LICENSE": "LICENSE", "LICENSE-Chart.js.md": "crates/gateway/ui/vendor/LICENSE.md"}
# Every file has the earliest date that a zip can hold, so that the same program packs to the same bytes.
EPOCH = 315532800
ARCHITECTURES = {"Advanced Micro Devices X86-64": "x86_64", "AArch64": "aarch64"}
# What every manylinux system has, of what a Rust program links.
SYSTEM_LIBRARY = re.compile(r"(libc|libm|libdl|librt|libpthread|libutil|libgcc_s|ld-linux-[\w-]+)\.so\.\d+")


class Member(NamedTuple):
    content: bytes
    mode: int = 0o644


class Linkage(NamedTuple):
    """What a program needs of the system."""

    architecture: str
    libraries: list[str]
    glibc: tuple[int, int] | None

    def foreign_libraries(self) -> list[str]:
        return [name for name in self.libraries if not SYSTEM_LIBRARY.fullmatch(name)]

    def platform_tag(self) -> str:
        """A manylinux tag promises that glibc is all that is needed (PEP 600). A plain one promises nothing."""
        if self.glibc is None or self.foreign_libraries():
            return f"linux_{self.architecture}"
        # pip knows no older tag on every architecture.
        major, minor = max(self.glibc, (2, 17))
        return f"manylinux_{major}_{minor}_{self.architecture}"


def output(*command: str | Path) -> str:
    # readelf's headings are translated.
    environment = os.environ | {"LC_ALL": "C"}
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def build(features: list[str]) -> Path:
    command = ["cargo", "build", "--locked", "--profile", "dist", "-p", "aloft"]
    command += ["--features", ",".join(features)] if features else []
    # Cargo says where the program is, wherever its settings put it.
    messages = map(json.loads, output(*command, "--message-format=json-render-diagnostics").splitlines())
    return next(Path(it["executable"]) for it in messages if it.get("executable") and it["target"]["name"] == "aloft")


def linkage_of(program: Path) -> Linkage:
    report = output("readelf", "--wide", "--file-header", "--dynamic", "--version-info", program)
    machine = re.findall(r"Machine: +(.+)", report)[0]
    if machine not in ARCHITECTURES:
        sys.exit(f"error: {program} is for {machine}, and only x86-64 and AArch64 can be packed")
    versions = [(int(major), int(minor)) for major, minor in re.findall(r"Name: GLIBC_(\d+)\.(\d+)", report)]
    # Packed relocations came with this glibc, but their version has no number.
    versions += [(2, 36)] if "Name: GLIBC_ABI_DT_RELR" in report else []
    return Linkage(ARCHITECTURES[machine], re.findall(r"\(NEEDED\).*\[(.+)\]", report), max(versions, default=None))


def check_version(program: Path, version: str) -> None:
    # A CUDA build cannot start where there is no driver, so a program that does not run is not refused.
    done = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60)
    if done.returncode == 0 and (said := done.stdout.partition("\n")[0]).split()[:2] != ["aloft", version]:
        sys.exit(f"error: the program says that it is `{said}`, but this checkout is aloft {version}")


def local_version(features: list[str], linkage: Linkage) -> str:
    """Tells builds apart, as in `+cuda.sm90`."""
    labels = {feature.rpartition("/")[2] for feature in features}
    if any(name.startswith(("libcuda", "libcublas")) for name in linkage.libraries):
        labels.add("cuda")
    card = [f"sm{cap}"] if "cuda" in labels and (cap := os.environ.get("CUDA_COMPUTE_CAP")) else []
    words = re.findall("[a-z0-9]+", " ".join(sorted(labels) + card).lower())
    return "+" + ".".join(words) if words else ""


def from_checkout(path: str | Path) -> Member:
    return Member((ROOT / path).read_bytes())


def write_tarball(folder: Path, name: str, program: Member, level: int) -> Path:
    # The README and the starter registry both point into docs/.
    pages = [str(page.relative_to(ROOT)) for kind in ("md", "png", "svg") for page in ROOT.glob(f"docs/**/*.{kind}")]
    sources = {path: path for path in ["README.md", "models.toml", *pages]} | LICENSES
    members = {path: from_checkout(source) for path, source in sources.items()} | {"aloft": program}
    tarball = folder / f"{name}.tar.gz"
    with gzip.GzipFile(tarball, "wb", level, mtime=0) as stream, tarfile.open(fileobj=stream, mode="w") as archive:
        for path, member in sorted(members.items()):
            entry = tarfile.TarInfo(f"{name}/{path}")
            entry.size, entry.mode, entry.mtime = len(member.content), member.mode, EPOCH
            archive.addfile(entry, io.BytesIO(member.content))
    return tarball


def record_line(path: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{path},sha256={digest},{len(content)}\n"


def write_wheel(folder: Path, version: str, license_name: str, platform: str, program: Member, level: int) -> Path:
    data, info, tag = f"aloft-{version}.data", f"aloft-{version}.dist-info", f"py3-none-{platform}"
    summary = tomllib.loads((ROOT / "crates/aloft/Cargo.toml").read_text("utf-8"))["package"]["description"]
    fields = [
        "Metadata-Version: 2.4",
        "Name: aloft",
        f"Version: {version}",
        f"Summary: {summary}",
        f"License-Expression: {license_name}",
        *(f"License-File: {name}" for name in LICENSES),
        "Classifier: Operating System :: POSIX :: Linux",
        "Classifier: Programming Language :: Rust",
        "Description-Content-Type: text/markdown",
    ]
    members = {
        # An installer moves this to the environment's bin/, so no Python stands between a signal and the program.
        f"{data}/scripts/aloft": program,
        f"{data}/data/share/aloft/models.toml": from_checkout("models.toml"),
        **{f"{info}/licenses/{name}": from_checkout(source) for name, source in LICENSES.items()},
        f"{info}/METADATA": Member("\n".join(fields).encode() + b"\n\n" + (ROOT / "README.md").read_bytes()),
        f"{info}/WHEEL": Member(f"Wheel-Version: 1.0\nGenerator: aloft\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()),
    }
    record = "".join(record_line(path, member.content) for path, member in members.items())
    members[f"{info}/RECORD"] = Member(f"{record}{info}/RECORD,,\n".encode())

    wheel = folder / f"aloft-{version}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, member in members.items():
            entry = zipfile.ZipInfo(path, time.gmtime(EPOCH)[:6])
            # pip keeps the executable bit only of what is marked as a regular file.
            entry.external_attr = (stat.S_IFREG | member.mode) << 16
            archive.writestr(entry, member.content, zipfile.ZIP_DEFLATED, level)
    return wheel


def write_sums(folder: Path) -> Path:
    """Lists the folder's earlier packages too, since a CPU build and a CUDA build take a run each."""
    archives = sorted([*folder.glob("aloft-*.tar.gz"), *folder.glob("aloft-*.whl")])
    sums = folder / "SHA256SUMS"
    sums.write_text("".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in archives))
    return sums


def package(binary: Path, features: list[str], out: Path, level: int) -> list[Path]:
    workspace = tomllib.loads((ROOT / "Cargo.toml").read_text("utf-8"))["workspace"]["package"]
    linkage = linkage_of(binary)
    # Cargo's 1.0.0-rc.1 is Python's 1.0.0rc1.
    version = workspace["version"].replace("-rc.", "rc")
    if not re.fullmatch(r"\d+\.\d+\.\d+(rc\d+)?", version):
        sys.exit(f"error: a wheel cannot have the version {version}\n  help: use the form 1.2.3 or 1.2.3-rc.1")
    version += local_version(features, linkage)
    if foreign := linkage.foreign_libraries():
        print(f"note: the program needs {', '.join(foreign)}, so the wheel is not manylinux", file=sys.stderr)

    out.mkdir(parents=True, exist_ok=True)
    # Packages get their names only when both are whole.
    with tempfile.TemporaryDirectory(dir=out) as name:
        scratch = Path(name)
        output("strip", "-o", stripped := scratch / "aloft", binary)
        stripped.chmod(0o755)
        check_version(stripped, workspace["version"])
        program = Member(stripped.read_bytes(), 0o755)
        archives = [
            write_tarball(scratch, f"aloft-{version}-linux-{linkage.architecture}", program, level),
            write_wheel(scratch, version, workspace["license"], linkage.platform_tag(), program, level),
        ]
        archives = [archive.replace(out / archive.name) for archive in archives]
    return [*archives, write_sums(out)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, metavar="PATH", help="pack this program, and build nothing")
    parser.add_argument("--features", default="", metavar="LIST", help="cargo features, which go into the version too")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", metavar="DIR", help="default: the checkout's dist/")
    parser.add_argument("--level", type=int, choices=range(10), default=9, metavar="0-9", help="of compression")
    options = parser.parse_args()
    features = options.features.replace(",", " ").split()
    try:
        binary = options.binary.resolve() if options.binary else build(features)
        print(*package(binary, features, options.out.resolve(), options.level), sep="\n")
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {error.cmd[0]} failed")
    except (OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
