"""ALOFT_REQUIRE, and the list of what a run did not cover."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import LIMIT_SECONDS

TESTS = """
import pytest

@pytest.mark.needs("openai-schema")
def test_schema(): pass

def test_other(): pytest.skip("no moon")

@pytest.mark.cluster
def test_cluster(): pass
"""


@pytest.fixture
def run_tests(tmp_path):
    def run_tests(tests=TESTS, **variables):
        (tmp_path / "test_it.py").write_text(tests)
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(Path(__file__).parent), **variables}
        command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "needs", "-m", "not cluster"]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=LIMIT_SECONDS
        )

    return run_tests


def test_a_run_ends_with_what_it_did_not_cover(run_tests):
    done = run_tests()
    ending = done.stdout.partition("not covered by this run")[2]
    assert done.returncode == 0 and "2 skipped" in ending
    for gap in [
        "openai-schema is missing",
        "llama.cpp is missing",
        "test_other (no moon)",
        "1 of the tests that tests/",
    ]:
        assert ending.count(gap) == 1, ending


def test_what_is_required_and_there_is_run(run_tests):
    done = run_tests(ALOFT_REQUIRE="openai-schema", ALOFT_OPENAPI=__file__)
    assert done.returncode == 0 and "1 passed" in done.stdout and "openai-schema" not in done.stdout


@pytest.mark.parametrize(
    ("names", "error"), [("openai-schema, llama.cpp", "llama.cpp is missing"), ("llamacpp", "names llamacpp, but")]
)
def test_what_is_required_and_missing_or_unknown_fails_the_run(run_tests, names, error):
    done = run_tests(ALOFT_REQUIRE=names, ALOFT_OPENAPI=__file__)
    assert done.returncode != 0 and error in done.stderr


def test_a_test_cannot_need_what_has_no_name(run_tests):
    done = run_tests(TESTS.replace("openai-schema", "schema"))
    assert done.returncode != 0 and "names schema, but" in done.stderr
