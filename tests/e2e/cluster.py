"""A real Kubernetes control plane on loopback: etcd, the API server and the scheduler. The test plays the kubelet."""

import json
import os
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager

import requests
from conftest import free_port, is_listening, output, running, wait_until

NAMESPACE = "aloft"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"


class Cluster:
    def __init__(self, folder, port):
        self.folder, self.url = folder, f"https://127.0.0.1:{port}"
        self.admin = self.kubeconfig("admin", "admin-token")
        # By pod. Those on a node in `lost_nodes` are left as they were.
        self.workers, self.lost_nodes = {}, set()

    def kubeconfig(self, name, token):
        cluster = {"server": self.url, "certificate-authority": str(self.folder / "apiserver.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return str(path)

    def tool(self, program, *arguments, **options):
        environment = os.environ | {"KUBECONFIG": self.admin, "KUBECACHEDIR": str(self.folder / "cache")}
        return output(program, "--namespace", NAMESPACE, *arguments, env=environment, **options)

    def call(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"authorization": "Bearer admin-token", "content-type": f"application/{kind}"}
        return requests.request(
            method, self.url + path, json=body, headers=headers, verify=self.folder / "apiserver.crt"
        )

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.call("GET", PODS).json()["items"]}

    def add_node(self, name, gpus, labels=None):
        room = {"cpu": "8", "memory": "64Gi", "ephemeral-storage": "200Gi", "pods": "10", "nvidia.com/gpu": str(gpus)}
        node = {
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
            "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
        }
        self.call("POST", "/api/v1/nodes", node).raise_for_status()

    def tend(self, name, pod):
        worker, node, container = self.workers.get(name), pod["spec"].get("nodeName"), pod["spec"]["containers"][0]
        if not node or node in self.lost_nodes:
            return
        if "deletionTimestamp" in pod["metadata"]:
            if worker:
                worker.terminate()
                worker.wait()
            self.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})
        elif not worker:
            token = next(variable["value"] for variable in container["env"] if variable["name"] == "ALOFT_JOIN_TOKEN")
            command = [os.environ["ALOFT_BINARY"], *container["args"]]
            self.workers[name] = subprocess.Popen(command, env=os.environ | {"ALOFT_JOIN_TOKEN": token})
            self.call("PATCH", f"{PODS}/{name}/status", {"status": {"phase": "Running"}})
        elif worker.poll() is not None and pod["status"]["phase"] == "Running":
            state = {
                "terminated": {
                    "exitCode": abs(worker.returncode),
                    "reason": "OOMKilled" if worker.returncode else "Completed",
                }
            }
            statuses = [
                {"name": "worker", "state": state, "ready": False, "restartCount": 0, "image": "", "imageID": ""}
            ]
            status = {"phase": "Failed" if worker.returncode else "Succeeded", "containerStatuses": statuses}
            self.call("PATCH", f"{PODS}/{name}/status", {"status": status})

    @contextmanager
    def kubelet(self):
        is_done = threading.Event()

        def tend_all():
            while not is_done.is_set():
                for name, pod in self.pods().items():
                    self.tend(name, pod)
                time.sleep(0.2)

        (thread := threading.Thread(target=tend_all)).start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()
            for worker in self.workers.values():
                worker.kill()
                worker.wait()


@contextmanager
def control_plane(folder):
    store, peer, port = (free_port() for _ in range(3))
    cluster = Cluster(folder, port)
    (folder / "tokens.csv").write_text("admin-token,admin,admin,system:masters\n")
    output("openssl", "genrsa", "-out", "accounts.key", "2048", cwd=folder)
    etcd = [f"--{kind}-client-urls=http://127.0.0.1:{store}" for kind in ("listen", "advertise")]
    api_server = [
        f"--etcd-servers=http://127.0.0.1:{store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--cert-dir=.",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        # No controller is running that would lift its taint from new nodes.
        "--disable-admission-plugins=TaintNodesByCondition",
    ]
    with ExitStack() as stack:
        options = {"cwd": folder, "stderr": stack.enter_context((folder / "control-plane.log").open("w"))}
        stack.enter_context(running("etcd", *etcd, f"--listen-peer-urls=http://127.0.0.1:{peer}", **options))
        stack.enter_context(running("kube-apiserver", *api_server, **options))
        wait_until(lambda: is_listening(port) and cluster.call("GET", "/readyz").ok)
        scheduler = [f"--kubeconfig={cluster.admin}", "--secure-port=0", "--leader-elect=false"]
        stack.enter_context(running("kube-scheduler", *scheduler, **options))
        cluster.tool("kubectl", "create", "namespace", NAMESPACE)
        cluster.tool("kubectl", "label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
        cluster.tool("kubectl", "create", "serviceaccount", "default")
        stack.enter_context(cluster.kubelet())
        yield cluster
