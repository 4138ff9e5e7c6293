import os
import signal
import subprocess
import sys
import time
import urllib.request
from datetime import UTC, datetime

import mlflow
import pytest
from conftest import free_port

START_LIMIT_SECONDS = 300


@pytest.fixture
def mlflow_url(tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1", "--backend-store-uri", "sqlite:///db"]
    environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", "mlflow", "server", *options]
    server = subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True)
    try:
        deadline = time.monotonic() + START_LIMIT_SECONDS
        while True:
            try:
                urllib.request.urlopen(f"{url}/health", timeout=5).close()
                break
            except OSError:
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
        yield url
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_each_runs_cost_is_written_onto_it(aloft, client, mlflow_url):
    tracking = mlflow.MlflowClient(mlflow_url)
    first, second = (tracking.create_run("0").info.run_id for _ in range(2))

    def ask(**tags):
        messages = [{"role": "user", "content": "Hello"}]
        return client.chat.completions.create(model="chat", messages=messages, max_tokens=4, **tags).usage.cost

    costs = {
        first: ask(metadata={"mlflow_run_id": first}),
        second: ask(extra_headers={"x-aloft-tags": f"mlflow_run_id={second}"}),
    }
    assert aloft("cost", "--mlflow", mlflow_url).returncode == 0

    # Writing again gives a run its whole cost, and a run that MLflow lacks does not stop the others.
    since = datetime.now(UTC).isoformat()
    costs[first] += ask(metadata={"mlflow_run_id": first})
    ask(metadata={"mlflow_run_id": "0" * 32})
    again = aloft("cost", "--mlflow", mlflow_url, "--since", since)
    assert again.returncode == 1 and "refused 1 of 2 runs" in again.stderr
    for run, requests in [(first, 2), (second, 1)]:
        metrics = tracking.get_run(run).data.metrics
        assert metrics["aloft.used_usd"] == pytest.approx(costs[run], abs=1e-12)
        assert metrics["aloft.allocated_usd"] > metrics["aloft.used_usd"]
        assert metrics["aloft.requests"] == requests
