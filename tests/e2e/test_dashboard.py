import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
import requests
from conftest import CHAT, ROOT, ask, run, serving

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
REGISTRY = f"""{CHAT}
[models."{MARKUP}"]
split = {{ chat = 1 }}
[pools.local]
hourly_usd = 3.60
[workloads.search]
owner = "{MARKUP}"
budget = {{ usd = 10, per = "month" }}
"""


@pytest.mark.cluster
def test_the_dashboard_in_a_browser(tmp_path):
    (tmp_path / "models.toml").write_text(REGISTRY)
    with serving(tmp_path) as base_url:
        ask(base_url, run(tmp_path, "keys", "create", "search").strip(), extra_body={"metadata": {MARKUP: MARKUP}})
        ask(base_url, run(tmp_path, "keys", "create", "default").strip())
        # A report first moves the journal's rows into the database.
        run(tmp_path, "cost")
        # The registry allows no markup in a workload's name, but the page must not count on that.
        with closing(sqlite3.connect(tmp_path / ".aloft" / "aloft.db")) as ledger, ledger:
            for table in ("requests", "hourly"):
                ledger.execute(f"UPDATE {table} SET workload = ? WHERE workload = 'default'", [MARKUP])
            ledger.execute("UPDATE decisions SET reason = ?, action = 'launch'", [MARKUP])
        settings = {
            "DASHBOARD": base_url.replace("/v1", "/ui"),
            "ADMIN_KEY": (tmp_path / ".aloft" / "admin.key").read_text(),
            "CHROMIUM": shutil.which("chromium"),
            "MARKUP": MARKUP,
            "REGISTRY_FILE": str(tmp_path / "models.toml"),
        }
        subprocess.run(
            ["node", "--test", "dashboard.test.js"], cwd=ROOT / "tests" / "e2e", env=os.environ | settings, check=True
        )


@pytest.mark.cluster
def test_the_dashboard_through_outages():
    environment = os.environ | {"CHROMIUM": shutil.which("chromium")}
    command = ["node", "--test", "--test-timeout=240000", "--test-force-exit", "outages.test.js"]
    subprocess.run(command, cwd=ROOT / "tests" / "e2e", env=environment, check=True)


def test_the_chart_library_is_the_published_one(base_url):
    served = requests.get(base_url.replace("/v1", "/ui/vendor/chart.umd.min.js"))
    assert served.content == (ROOT / "tests/e2e/node_modules/chart.js/dist/chart.umd.min.js").read_bytes()
