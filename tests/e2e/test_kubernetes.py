import json
import os
import signal
import subprocess
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import yaml
from cluster import NAMESPACE, PODS, control_plane
from conftest import CHAT, ROOT, ask, decided, free_port, output, ready_workers, report, run, serving, wait_until

pytestmark = pytest.mark.cluster

CHART = ROOT / "deploy" / "helm" / "aloft"
EXAMPLE = CHART / "examples" / "spot-gpus.yaml"
VLLM_EXAMPLE = CHART / "examples" / "vllm-spot.yaml"
SPOT_NODE = {"karpenter.sh/capacity-type": "spot"}
SMALL = {"threads": 1, "memory": "1 GiB", "device": "cpu", "idle_timeout": "3s", "pending_timeout": "4s"}


@pytest.fixture
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def install(cluster, folder, monkeypatch, **spot):
    """Installs the example, shrunk to fit here, and gives the gateway the chart's files and its account's token."""
    address = f"127.0.0.1:{free_port()}"
    values = {
        "gateway": {"replicas": 1},
        "database": {"secret": ""},
        "fleet": {"join_url": address},
        "registry": CHAT + "batch_sequences = 1\nslo = { first_token = '500ms' }",
        "pools": {"baseline": SMALL, "spot": SMALL | {"max_machines": 1} | spot},
    }
    cluster.tool("helm", "install", "aloft", CHART, "--values", EXAMPLE, "--values", "-", input=json.dumps(values))
    for name, text in json.loads(cluster.tool("kubectl", "get", "configmap/aloft", "-ojson"))["data"].items():
        (folder / name).write_text(text.replace("/var/lib/aloft/data", "data"))
    monkeypatch.setenv(
        "KUBECONFIG", cluster.kubeconfig("gateway", cluster.tool("kubectl", "create", "token", "aloft").strip())
    )
    return lambda: serving(folder, listen=address)


@contextmanager
def overloaded(base_url, key):
    """Every answer must be the same, wherever it ran and however often it moved."""
    client, is_done, answers = openai.OpenAI(base_url=base_url, api_key=key, max_retries=0), threading.Event(), set()

    def keep_asking(number):
        while not is_done.is_set():
            options = {"extra_headers": {"cache-control": "no-store"}, "max_tokens": 24, "temperature": 0}
            answers.add(client.completions.create(model="chat", prompt="Once upon a time", **options).choices[0].text)

    with ThreadPoolExecutor(6) as clients:
        outcomes = clients.map(keep_asking, range(6))
        try:
            yield
        finally:
            is_done.set()
        list(outcomes)
    assert len(answers) == 1


def spot_pod(folder, other_than=None):
    return wait_until(
        lambda: [
            one["instance"] for one in ready_workers(folder) if one["tier"] == "spot" and one["instance"] != other_than
        ]
    )[0]


def test_the_fleet_grows_survives_preemption_shrinks_and_is_adopted(cluster, tmp_path, monkeypatch):
    gateway = install(cluster, tmp_path, monkeypatch)
    cluster.add_node("owned", gpus=1)
    with gateway() as base_url:
        key = run(tmp_path, "keys", "create", "default").strip()
        assert ask(base_url, key).startswith("baseline-")
        (baseline,) = cluster.pods()

        with overloaded(base_url, key):
            # There is no spot node yet.
            reason = wait_until(lambda: decided(tmp_path, "end"))[-1]
            assert "no capacity" in reason and "didn't match Pod's node affinity/selector" in reason
            assert [pool["pool"] for pool in report(tmp_path, "cost")["pools"]] == ["baseline"]
            wait_until(lambda: [one["hourly_usd"] for one in report(tmp_path, "audit")["machines"]] == [0.80, 0])

            cluster.add_node("cheap", gpus=2, labels=SPOT_NODE)
            first = spot_pod(tmp_path)
            pod = cluster.pods()[first]
            assert pod["spec"]["nodeName"] == "cheap" and "ownerReferences" not in pod["metadata"]
            assert (pod["spec"]["restartPolicy"], pod["spec"]["activeDeadlineSeconds"]) == ("Never", 12 * 3600 + 60)

            cluster.call("DELETE", f"{PODS}/{first}")
            second = spot_pod(tmp_path, other_than=first)
            cluster.workers[second].kill()
            wait_until(lambda: any("OOMKilled" in reason for reason in decided(tmp_path, "end")))
            spot_pod(tmp_path, other_than=second)
        wait_until(lambda: list(cluster.pods()) == [baseline])

    # Beside the pod that is adopted: one that has this deployment's labels, and one that has not.
    for name, labels in [("orphan", cluster.pods()[baseline]["metadata"]["labels"]), ("stranger", {})]:
        cluster.call(
            "POST",
            PODS,
            {
                "metadata": {"name": name, "labels": labels},
                "spec": pod["spec"] | {"nodeName": "", "nodeSelector": {"no": "node"}},
            },
        ).raise_for_status()
    with gateway() as base_url:
        ask(base_url, key)
        wait_until(lambda: set(cluster.pods()) == {baseline, "stranger"})
        assert [worker["instance"] for worker in ready_workers(tmp_path)] == [baseline] and not decided(
            tmp_path, "launch"
        )


def test_a_pod_on_a_node_that_has_vanished_is_replaced_and_removed(cluster, tmp_path, monkeypatch):
    gateway = install(cluster, tmp_path, monkeypatch, min_machines=1, pod={"terminationGracePeriodSeconds": 1})
    cluster.add_node("cheap", gpus=1, labels=SPOT_NODE)
    (tmp_path / "baseline.yaml").write_text(
        (tmp_path / "baseline.yaml").read_text().replace("tolerations:", "toleration:")
    )
    with gateway():
        assert 'unknown field "spec.toleration"' in wait_until(lambda: decided(tmp_path, "end"))[-1]
        first = spot_pod(tmp_path)
        cluster.lost_nodes.add("cheap")
        cluster.workers[first].send_signal(signal.SIGSTOP)
        cluster.call("DELETE", "/api/v1/nodes/cheap")
        cluster.add_node("another", gpus=1, labels=SPOT_NODE)
        spot_pod(tmp_path, other_than=first)
        assert first not in cluster.pods()


def test_values_reach_the_workers_pods():
    cache = {"name": "models", "persistentVolumeClaim": {"claimName": "cache"}}
    values = {
        "image": {"repository": "example/aloft", "tag": 20261225},
        "pools": {"spot": {"pod": {"volumes": [cache]}}},
    }
    command = [
        "helm",
        "template",
        CHART,
        "--values",
        EXAMPLE,
        "--values",
        "-",
        "--show-only",
        "templates/registry.yaml",
    ]
    files = yaml.safe_load(output(*command, input=json.dumps(values)))["data"]
    pod = yaml.safe_load(files["spot.yaml"])["spec"]
    assert pod["containers"][0]["image"] == "example/aloft:20261225-cuda"
    assert [volume for volume in pod["volumes"] if volume["name"] != "tmp"] == [cache]
    clash = subprocess.run(command, input="server: { listen: x }", capture_output=True, text=True)
    assert "the chart sets `listen` itself" in clash.stderr


def test_the_vllm_example_has_a_valid_registry_and_confined_pods_with_shared_memory(cluster, tmp_path, monkeypatch):
    override = {"chat": {"gpus": 2, "engine": {"args": ["--enforce-eager"], "env": {"A": "b"}}}}
    values = json.dumps({"huggingFaceSecret": "hub", "pools": {"spot": {"models": override}}})
    output("helm", "lint", "--strict", CHART, "--values", VLLM_EXAMPLE)
    cluster.tool("helm", "install", "aloft", CHART, "--values", VLLM_EXAMPLE, "--values", "-", input=values)
    files = json.loads(cluster.tool("kubectl", "get", "configmap/aloft", "-ojson"))["data"]
    assert tomllib.loads(files["models.toml"])["pools"]["spot"]["models"] == override

    # A small model takes the place of the example's.
    for name, text in files.items():
        text = text.replace("Qwen/Qwen3-8B", "HuggingFaceTB/SmolLM2-135M-Instruct").replace("16384", "2048")
        (tmp_path / name).write_text(text.replace("/var/lib/aloft/data", "data"))
    monkeypatch.setenv("DATABASE_URL", "postgres://127.0.0.1/unused")
    checked = run(tmp_path, "check")
    assert "on vllm" in checked and "is valid" in checked

    for pool in ("baseline", "spot"):
        spec = yaml.safe_load(files[f"{pool}.yaml"])["spec"]
        (worker,) = spec["containers"]
        assert worker["image"] == "aloft:0.1.0-vllm" and "HF_TOKEN" in [each["name"] for each in worker["env"]]
        assert {"name": "shm", "mountPath": "/dev/shm"} in worker["volumeMounts"]
        assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "4Gi"}} in spec["volumes"]
        reply = cluster.call(
            "POST", f"{PODS}?dryRun=All&fieldValidation=Strict", {"metadata": {"name": "trial"}, "spec": spec}
        )
        assert reply.ok, reply.text

    other = subprocess.run(["helm", "template", CHART, "--set", "pools.cpu.engine=sglang"], capture_output=True)
    assert b"can only be `vllm`" in other.stderr


def test_the_chart_lints_and_its_pods_and_its_account_are_confined(cluster):
    options = ["--values", EXAMPLE, "--set", "tlsSecret=tls,huggingFaceSecret=hub"]
    for arguments in ([], [*options, "--set", "podMonitor.enabled=true"]):
        output("helm", "lint", "--strict", CHART, *arguments)
    cluster.tool("helm", "install", "aloft", CHART, *options)
    keys = cluster.tool("kubectl", "get", "secret/aloft", "-ojsonpath={.data}")
    cluster.tool("helm", "upgrade", "aloft", CHART, *options)
    assert keys == cluster.tool("kubectl", "get", "secret/aloft", "-ojsonpath={.data}")

    # The namespace admits only restricted pods.
    gateway = json.loads(cluster.tool("kubectl", "get", "statefulset/aloft", "-ojson"))["spec"]["template"]["spec"]
    gateway["volumes"].append({"name": "data", "emptyDir": {}})
    worker = yaml.safe_load(cluster.tool("kubectl", "get", "configmap/aloft", r"-ojsonpath={.data.spot\.yaml}"))["spec"]
    for spec in (gateway, worker):
        reply = cluster.call(
            "POST", f"{PODS}?dryRun=All&fieldValidation=Strict", {"metadata": {"name": "trial"}, "spec": spec}
        )
        assert reply.ok, reply.text

    def may(*action):
        account = f"--as=system:serviceaccount:{NAMESPACE}:aloft"
        command = ["kubectl", "auth", "can-i", "--namespace", NAMESPACE, account, *action]
        return (
            subprocess.run(command, env=os.environ | {"KUBECONFIG": cluster.admin}, capture_output=True).returncode == 0
        )

    forbidden = [
        ("get", "secrets"),
        ("create", "pods", "--subresource=exec"),
        ("patch", "pods"),
        ("list", "pods", "--all-namespaces"),
    ]
    assert may("create", "pods") and not any(may(*action) for action in forbidden)
