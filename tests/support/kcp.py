"""Setting up a sandbox's backend for a test, and talking to its gateway."""

import json
import os
import queue
import secrets
import subprocess
import sys
import threading
from contextlib import suppress

import httpx

from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary

LIFT_DELAY = 3  # seconds, in the sandbox that most tests share
LC = "/apis/core.kcp.io/v1alpha1/logicalclusters"
TENANCY = "/apis/tenancy.kcp.io/v1alpha1"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
CONFIGMAPS = "/api/v1/namespaces/default/configmaps"
WHOAMI = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
MERGE = {"Content-Type": "application/merge-patch+json"}
JSON_PATCH = {"Content-Type": "application/json-patch+json"}
APPLY = {"Content-Type": "application/apply-patch+yaml"}
TABLE = {"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1"}


def unique(prefix="tt"):
    return prefix + secrets.token_hex(5)


def entry():
    """A terminator of this test's own. It has no type, which only content and holds need."""
    return f"root:{unique()}"


def at(terminator, cluster="*", service="terminatingworkspaces"):
    return f"/services/{service}/{terminator}/clusters/{cluster}"


def name_of(document):
    return document["metadata"]["annotations"]["kcp.io/cluster"]


def ok(response):
    assert response.is_success, f"{response.status_code}: {response.text}"
    return response.json()


def listed(client, terminator, **query):
    return {name_of(item) for item in ok(client.get(at(terminator) + LC, params=query))["items"]}


def refusal(response, code):
    """The message of a Status with this code."""
    assert response.status_code == code, response.text
    status = response.json()
    assert (status["kind"], status["code"]) == ("Status", code)
    return status["message"]


def release(client, terminator, cluster):
    """As a controller does it: read, patch on that version, and start again after a conflict."""
    while True:
        current = ok(client.get(f"{at(terminator, cluster)}{LC}/cluster"))
        rest = [name for name in current["status"]["terminators"] if name != terminator]
        patch = {
            "metadata": {"resourceVersion": current["metadata"]["resourceVersion"]},
            "status": {"terminators": rest},
        }
        response = client.patch(f"{at(terminator, cluster)}{LC}/cluster/status", json=patch, headers=MERGE)
        if response.status_code != 409:
            return ok(response)


class Shard:
    """A shard as system:masters. Clusters made here have no Workspace, and cost next to nothing."""

    def __init__(self, client):
        self.client = client

    def get(self, cluster):
        response = self.client.get(f"/clusters/{cluster}{LC}/cluster")
        return None if response.status_code == 404 else ok(response)

    def patch(self, cluster, patch, subresource=""):
        return ok(self.client.patch(f"/clusters/{cluster}{LC}/cluster{subresource}", json=patch, headers=MERGE))

    def label(self, cluster, **labels):
        return self.patch(cluster, {"metadata": {"labels": labels}})

    def create(self, *terminators, labels=None, **spec):
        cluster = unique("cluste")
        metadata = {"name": "cluster", "labels": labels or {}}
        spec |= {"terminators": terminators, "directlyDeletable": True}
        body = {"apiVersion": "core.kcp.io/v1alpha1", "kind": "LogicalCluster", "metadata": metadata, "spec": spec}
        ok(self.client.post(f"/clusters/{cluster}{LC}", json=body))
        phase = "Initializing" if spec.get("initializers") else "Ready"

        def settled():
            metadata = self.get(cluster)["metadata"]
            protected = not terminators or "kcp.io/has-terminators" in metadata["finalizers"]
            return metadata.get("labels", {}).get("tenancy.kcp.io/phase") == phase and protected

        wait_for(settled, f"{cluster} to be {phase}")
        return cluster

    def delete(self, cluster):
        ok(self.client.delete(f"/clusters/{cluster}{LC}/cluster"))

    def terminating(self, *terminators, **options):
        cluster = self.create(*terminators, **options)
        self.delete(cluster)
        wait_for(lambda: self.get(cluster)["metadata"]["labels"]["tenancy.kcp.io/phase"] == "Terminating", "the phase")
        return cluster

    def swept(self, cluster):
        """Waits until kcp has nothing more to write to a terminating cluster."""
        finalizer = "core.kcp.io/logicalcluster-deletion"
        wait_for(lambda: finalizer not in self.get(cluster)["metadata"]["finalizers"], "the sweep")
        return self.get(cluster)


class Watch:
    """A watch that is read in the background. `next` gives None once it has ended."""

    def __init__(self, client, path, headers=None, **query):
        request = client.build_request("GET", path, params={"watch": "1", **query}, headers=headers, timeout=None)
        self.response = client.send(request, stream=True)
        self._events = queue.Queue()
        self.broke = False
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        try:
            for line in self.response.iter_lines():
                self._events.put(json.loads(line))
        except httpx.HTTPError:
            self.broke = True
        finally:
            self._events.put(None)

    def __enter__(self):
        assert self.response.status_code == 200, self.next()
        return self

    def __exit__(self, *_):
        if self.response.is_closed:  # its connection is back in the pool, and may serve another thread by now
            return
        with suppress(OSError):
            self.response.extensions["network_stream"].get_extra_info("socket").shutdown(2)

    def next(self, timeout=30):
        return self._events.get(timeout=timeout)

    def until(self, condition, timeout=30):
        """The events up to the first that meets the condition."""
        events = []
        while not events or not condition(events[-1]):
            events.append(self.next(timeout))
            assert events[-1] is not None, f"the watch ended after {events}"
        return events

    def rest(self, timeout=30):
        return [*iter(lambda: self.next(timeout), None)]


def await_event(client, path, kind, since):
    """The first event of this kind after that version. As any client must, it resumes a watch that has ended: the
    gateway ends one whose caller's access a slow kcp has not confirmed for a while.
    """

    def next_watch():
        nonlocal since
        with Watch(client, path, resourceVersion=since, timeoutSeconds=10) as watch:
            for event in iter(lambda: watch.next(120), None):
                assert event["type"] != "ERROR", event
                since = event["object"]["metadata"]["resourceVersion"]
                if event["type"] == kind:
                    return event["object"]
        return None

    return wait_for(next_watch, f"an event {kind}", 120)


def kubectl_command(box, user, path, *words):
    kubeconfig = box.kubeconfig(user, box.gateway + path)
    return [find_binary("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={box.directory}/cache", *words]


def run(command, *, code=0, env=None, **options):
    """What a program printed: its output, or after a failure its errors too."""
    path = [os.path.dirname(sys.executable), os.path.dirname(find_binary("kubectl")), os.environ["PATH"]]  # noqa: PTH120
    env = os.environ | {"PATH": os.pathsep.join(path)} | {key: str(value) for key, value in (env or {}).items()}
    options = {"input": "", "timeout": 500} | options
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=env, **options)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr * bool(code)


def vwgate(kubeconfig, *words, **options):
    return run([sys.executable, "-m", "vwgate", *words], env={"KUBECONFIG": kubeconfig}, **options)
