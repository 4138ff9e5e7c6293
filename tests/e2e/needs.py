"""What some tests need and a machine may lack. They are skipped without it, unless ALOFT_REQUIRE names it."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", "."))
VLLM_PYTHON = Path(os.environ.get("VLLM_PYTHON", ""))
OLD_ALOFT = Path(os.environ.get("OLD_ALOFT_BINARY", ""))
OPENAI_SCHEMA = Path(os.environ.get("ALOFT_OPENAPI", ""))


class Need(NamedTuple):
    is_met: bool
    covers: str
    remedy: str


NEEDS = {
    "llama.cpp": Need(
        all((LLAMA_CPP / program).is_file() for program in ("llama-server", "llama-quantize")),
        "llama-quantize's files, and llama-server as an engine and as an upstream",
        "install micromamba, or set LLAMA_CPP to the folder with llama-server and llama-quantize",
    ),
    "vllm": Need(VLLM_PYTHON.is_file(), "vLLM as an engine", "run tests/engines, which installs it"),
    "old-aloft": Need(OLD_ALOFT.is_file(), "workers from an earlier commit", "run tests/upgrade, which builds one"),
    "openai-schema": Need(
        OPENAI_SCHEMA.is_file(),
        "replies against OpenAI's schema",
        "set ALOFT_OPENAPI to the absolute path of OpenAI's openapi.json",
    ),
}
UNMET = {name: f"{name} is missing: {need.remedy}" for name, need in NEEDS.items() if not need.is_met}


def check_known(names, source):
    if unknown := sorted(set(names) - NEEDS.keys()):
        raise pytest.UsageError(f"{source} names {', '.join(unknown)}, but the names are {', '.join(NEEDS)}")


def pytest_configure(config):
    config.addinivalue_line("markers", f"needs(name): skipped without one of {', '.join(NEEDS)}")
    required = os.environ.get("ALOFT_REQUIRE", "").replace(",", " ").split()
    check_known(required, "ALOFT_REQUIRE")
    if missing := [f"ALOFT_REQUIRE is not met: {UNMET[name]}" for name in required if name in UNMET]:
        raise pytest.UsageError(*missing)


def pytest_collection_modifyitems(items):
    for item in items:
        names = [name for mark in item.iter_markers("needs") for name in mark.args]
        check_known(names, item.nodeid)
        for name in UNMET.keys() & names:
            item.add_marker(pytest.mark.skip(reason=UNMET[name]))


def suite_of(item):
    marked = (f"tests/{name}" for name in ("cluster", "engines") if item.get_closest_marker(name))
    return next(marked, "a plain tests/e2e/run")


def gaps(stats):
    for name, reason in UNMET.items():
        yield f"{NEEDS[name].covers} ({reason})"
    for report in stats.get("skipped", []):
        if (reason := report.longrepr[2].removeprefix("Skipped: ")) not in UNMET.values():
            yield f"{report.nodeid} ({reason})"
    for suite, count in sorted(Counter(map(suite_of, stats.get("deselected", []))).items()):
        yield f"{count} of the tests that {suite} runs"


# Outermost, so that this comes after the list of failures.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield
    terminalreporter.section("not covered by this run")
    for line in list(gaps(terminalreporter.stats)) or ["nothing was skipped"]:
        terminalreporter.line(line)
