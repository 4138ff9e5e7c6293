"""What commit 3eac702 offered still works, and what it stored still opens. Additions are fine."""

import json
import re
import subprocess

import pytest
import stored
from facts import Facts, differences
from harness import HERE
from interface import PARTS, observe

# Wrong results of the release, and what they are now. The AI SDK refuses a reply with null citations.
CORRECTIONS = {"citations:null": "citations:list"}


@pytest.mark.parametrize("part", PARTS)
def test_all_that_the_release_offered_is_still_there(part):
    recorded = Facts.parse((HERE / "recorded" / f"{part}.txt").read_text())
    released = {(subject, place, CORRECTIONS.get(word, word)) for subject, place, word in recorded}
    assert released
    if gone := Facts(released - observe(part)):
        pytest.fail(f"the release had these, and this program does not:\n{gone.text()}", pytrace=False)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_releases_ledger_and_spool_give_the_same_reports(kind):
    read, reports = stored.reopen(kind)
    if changes := differences(json.loads(read("reports.json")), reports):
        pytest.fail("\n".join(changes), pytrace=False)


def test_the_releases_profile_gives_the_same_times():
    released = json.loads((stored.STORED / "profile.json").read_text())
    assert stored.simulate_profile() == pytest.approx(released, rel=0.01)


def test_each_of_the_charts_values_still_takes_effect():
    values = HERE / "inputs" / "values.yaml"
    command = ["helm", "template", "aloft", HERE.parents[1] / "deploy" / "helm" / "aloft", "--values", values]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    marks = re.findall(r"set-[a-z-]+|\b77\d+", values.read_text()) + ["NodePort", "kind: PodMonitor"]
    assert [mark for mark in marks if mark not in done.stdout] == []
