"""deploy/kubernetes against a real API server, and its containers' commands and probes as processes.

Needs root, iproute2, etcd, kube-apiserver and kubectl. No image is built and no pod is run.
"""

import base64
import contextlib
import json
import math
import os
import re
import secrets
import shutil
import subprocess
import sys

import pytest
from lan import Lan, require
from support import ROOT, eventually, read_until, run, started, write

pytestmark = pytest.mark.timeout(180)

TOKEN = "the cluster's token"
PODS = {"client": "10.79.0.1", "master": "10.79.0.2", "worker-1": "10.79.0.3", "worker-2": "10.79.0.4"}


@contextlib.contextmanager
def api_server(folder):
    """Yield a `kubectl` for a new API server, on the loopback of a host that has no other network."""
    require("etcd", "kube-apiserver", "kubectl", "openssl")
    key, password = folder / "key.pem", secrets.token_hex()
    run(["openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key])
    users = write(folder / "users.csv", f"{password},admin,1,system:masters\n")
    configuration = f"""
        clusters:
          - {{name: c, cluster: {{server: "https://127.0.0.1:6443", certificate-authority: apiserver.crt}}}}
        users: [{{name: u, user: {{token: "{password}"}}}}]
        contexts: [{{name: x, context: {{cluster: c, user: u, namespace: asyncluster}}}}]
        current-context: x
    """
    client = ["kubectl", "--kubeconfig", write(folder / "config", configuration), "--cache-dir", folder]
    daemons = [
        ["etcd", f"--data-dir={folder}/etcd"],
        [
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=10.79.1.1",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--cert-dir={folder}",
            f"--token-auth-file={users}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=test",
        ],
    ]
    with Lan({"api": "10.79.1.1"}).running() as lan, contextlib.ExitStack() as stack:

        def kubectl(*arguments, **options):
            return run(lan.on("api", *client, "--warnings-as-errors", *arguments), **options)

        log = stack.enter_context(open(folder / "log", "w"))
        for command in daemons:
            stack.callback(
                stack.enter_context(subprocess.Popen(lan.on("api", *command), stdout=log, stderr=log)).kill
            )
        eventually(
            lambda: kubectl("get", "--raw", "/readyz", check=False).stdout == "ok",
            seconds=90,
            otherwise=lambda: (folder / "log").read_text()[-5000:],
        )
        yield kubectl


@pytest.fixture(scope="module")
def accepted(tmp_path_factory):
    """What the API server stored: objects by kind, and a pod from each template by component."""
    folder = tmp_path_factory.mktemp("kubernetes")
    manifests = shutil.copytree(ROOT / "deploy/kubernetes", folder / "manifests")
    write(manifests / "token", TOKEN + "\n")
    with api_server(folder) as kubectl:

        def create_pod(name, template, **options):
            pod = {**template, "apiVersion": "v1", "kind": "Pod"}
            pod["metadata"] = {**template["metadata"], "name": name}
            return kubectl("create", "--filename=-", "--output=json", input=json.dumps(pod), **options)

        listed = kubectl("apply", "--validate=strict", "--kustomize", manifests, "--output=json").stdout
        job = kubectl("create", "--validate=strict", "--kustomize", manifests / "job", "--output=json").stdout
        objects = {item["kind"]: item for item in [*json.loads(listed)["items"], json.loads(job)]}
        # From here on, this stands in for the controllers. Only pods are refused for their security.
        kubectl("create", "serviceaccount", "default")
        for component, kind in {"master": "StatefulSet", "worker": "Deployment", "client": "Job"}.items():
            template = objects[kind]["spec"]["template"]
            for claim in objects[kind]["spec"].get("volumeClaimTemplates", []):
                name = claim["metadata"]["name"]
                template["spec"]["volumes"].append(
                    {"name": name, "persistentVolumeClaim": {"claimName": name}}
                )
            objects[component] = json.loads(create_pod(component, template).stdout)
        template["spec"]["securityContext"] |= {"runAsNonRoot": False, "runAsUser": 0}
        objects["refusal"] = create_pod("as-root", template, check=False).stderr
    return objects


def container(pod):
    (only,) = pod["spec"]["containers"]
    return only


def port_number(pod, port):
    return {each["name"]: each["containerPort"] for each in container(pod)["ports"]}[port]


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


def test_the_api_server_accepts_the_pods_at_the_restricted_level(accepted):
    assert 'violates PodSecurity "restricted:latest"' in accepted["refusal"]  # so the level was enforced
    assert len({container(accepted[name])["image"] for name in ("master", "worker", "client")}) == 1
    user = re.search(r"^USER (\d+)", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)[1]
    assert accepted["worker"]["spec"]["securityContext"]["runAsUser"] == int(user)


def test_the_service_the_policy_and_the_grace_period_fit_the_pods(accepted):
    master, worker, client = pods = [accepted[name] for name in ("master", "worker", "client")]
    service, policy = accepted["Service"]["spec"], accepted["NetworkPolicy"]["spec"]
    assert [selects(service["selector"], pod) for pod in pods] == [True, False, False]
    assert all(port["port"] == port_number(master, port["targetPort"]) for port in service["ports"])
    members = policy["ingress"][0]
    for selector in (policy["podSelector"], members["from"][0]["podSelector"]):
        assert all(selects(selector["matchLabels"], pod) for pod in (master, worker, client))
    listening = {port["containerPort"] for pod in (master, worker) for port in container(pod)["ports"]}
    assert {port["port"] for port in members["ports"]} == listening
    drain = re.search(r"--drain-seconds=(\d+)", " ".join(container(worker)["args"]))[1]
    assert int(drain) + 5 <= worker["spec"]["terminationGracePeriodSeconds"]


class Kubelet:
    """Does what the kubelet would, with a host of the `Lan` and some folders in place of a container."""

    def __init__(self, accepted, lan, folder):
        self._accepted, self._lan, self._folder = accepted, lan, folder

    def start(self, host, command=None):
        pod = self._accepted[host.partition("-")[0]]
        spec = container(pod)
        variables = {each["name"]: self._value(each, spec, host) for each in spec["env"]}
        folders = {"/opt/examples": ROOT / "examples"}  # where the Dockerfile copies them
        for mount in spec["volumeMounts"]:
            folders[mount["mountPath"]] = self._folder / host / mount["name"]
            folders[mount["mountPath"]].mkdir(parents=True, exist_ok=True)

        def expand(argument):
            argument = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], argument)
            return re.sub("|".join(folders), lambda match: str(folders[match[0]]), argument)

        command = command or map(expand, spec["command"] + spec.get("args", []))
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        hosts = write(
            self._folder / "hosts", f"{PODS['master']} {self._accepted['Service']['metadata']['name']}\n"
        )
        with_dns = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
        environment = variables | {"PATH": path, "TMPDIR": str(folders["/tmp"])}
        return started(self._lan.on(host, *with_dns, *command), env=environment, cwd=folders["/tmp"])

    def probe(self, host):
        """Return whether each of the pod's probes succeeds."""
        pod, outcomes = self._accepted[host.partition("-")[0]], []
        for probe in (value for name, value in container(pod).items() if name.endswith("Probe")):
            action = probe.get("tcpSocket") or probe["httpGet"]
            program = f"import http.client as h; c = h.HTTPConnection({PODS[host]!r}, "
            program += f"{port_number(pod, action['port'])}); c.connect()"
            if "path" in action:
                program += f"; c.request('GET', {action['path']!r}); assert c.getresponse().status == 200"
            outcomes.append(
                not run(self._lan.on("client", sys.executable, "-c", program), check=False).returncode
            )
        return outcomes

    def _value(self, variable, spec, host):
        match variable.get("valueFrom"):
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return PODS[host]
            case {"resourceFieldRef": {"resource": "limits.cpu"}}:
                return str(math.ceil(float(spec["resources"]["limits"]["cpu"])))
            case {"secretKeyRef": {"name": name, "key": key}}:
                assert name == self._accepted["Secret"]["metadata"]["name"]
                return base64.b64decode(self._accepted["Secret"]["data"][key]).decode()
        return variable["value"]


CLIENT = """
    import socket
    from asyncluster import sync

    @sync.remote_class(max_restarts=1)
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count, socket.gethostname()

    client = sync.connect()
    counter = Counter()
    while True:
        print("counted", *counter.add(), sorted((w.address, w.total_cpus) for w in client.status().workers))
        input()
"""


def test_the_containers_commands_form_a_cluster_that_outlasts_each_of_its_pods(accepted, tmp_path):
    def count(client):
        client.stdin.write("\n")
        client.stdin.flush()
        return read_until(client, r"counted (\d+) (\S+)").groups()

    with Lan(PODS).running() as lan, contextlib.ExitStack() as stack:
        kubelet = Kubelet(accepted, lan, tmp_path)
        workers = {host: stack.enter_context(kubelet.start(host)) for host in ("worker-1", "worker-2")}
        read_until(workers["worker-1"], "Waiting up to")  # pods start in any order
        assert kubelet.probe("worker-1") == [False] * 2 and kubelet.probe("master") == [False] * 3
        master = stack.enter_context(kubelet.start("master"))
        for host, worker in workers.items():
            read_until(worker, "has joined")
            assert kubelet.probe(host) == [True] * 2
        assert kubelet.probe("master") == [True] * 3
        with kubelet.start("client") as job:
            assert (job.stdout.read(), job.wait()) == ("2\n", 0)

        with kubelet.start("client", ["python", write(tmp_path / "project/main.py", CLIENT)]) as client:
            first, cluster = read_until(client, r"counted 1 (\S+) (.*)").groups()
            assert cluster == str([(f"{PODS[host]}:8012", 4.0) for host in workers])
            master.terminate()
            assert master.wait(30) == 0
            stack.enter_context(kubelet.start("master"))
            for worker in workers.values():
                read_until(worker, "joined the master .* again")
            assert count(client) == ("2", first)
            (other,) = workers.keys() - {first}
            workers[first].terminate()
            assert workers[first].wait(30) == 0
            assert count(client) == ("3", other)
    assert os.listdir(tmp_path / "master/data/store")
