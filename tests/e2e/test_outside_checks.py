"""Other people's tools, run as they are."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(sys.executable).parent
# Its requests are sampled, with no seed and no cap, and a model this small sometimes never stops.
ATTEMPTS = 4


@pytest.mark.parametrize(("form", "possible"), [("openai-chat", 7), ("open-responses", 11), ("anthropic", 7)])
def test_llm_comply_passes_every_case_that_a_text_only_model_can(base_url, client, form, possible):
    command = [TOOLS / "llm-comply", "-u", base_url, "-k", client.api_key, "-m", "chat", "--format", form, "--json"]
    passed, failed = set(), []
    for _ in range(ATTEMPTS):
        only = ["--filter", ",".join(case["id"] for case in failed)] if failed else []
        cases = json.loads(subprocess.run([*command, "--timeout", "300", *only], capture_output=True).stdout)["results"]
        passed |= {case["id"] for case in cases if case["status"] == "passed"}
        failed = [case for case in cases if case["status"] == "failed" and "image" not in case["id"]]
        errors = [error for case in failed for error in case["errors"]]
        assert all(any(cut in error for cut in ["'length'", "'max_tokens'", "'incomplete'"]) for error in errors), (
            failed
        )
        if not failed:
            break
    assert len(passed) == possible, failed
