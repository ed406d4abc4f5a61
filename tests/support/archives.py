"""Filling workspaces, and reading archives without the code under test."""

import io
import json
import tarfile

import pyrage
from aiohttp import web

from proxy.api.decoding import decode
from tests.support.kcp import ok, unique, vwgate
from vwgate.archive.tarball import zstd
from vwgate.sandbox.admin import wait_for

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
ADMISSION = "/apis/admissionregistration.k8s.io/v1"
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
READ_ALL = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]


class Space:
    """A workspace, as kcp's admin."""

    def __init__(self, box, path):
        self.box, self.path, self.client = box, path, box.admin.client
        self.parent, _, self.name = path.rpartition(":")
        self.cluster = box.admin.workspace(self.name, parent=self.parent)["spec"]["cluster"]

    @classmethod
    def new(cls, box, type_name="root:universal", parent="root", name=None):
        box.admin.create_workspace(name := name or unique(), type_name, parent=parent)
        return cls(box, f"{parent}:{name}")

    def url(self, path):
        return f"/clusters/{self.cluster}{path}"

    def get(self, path):
        return ok(self.client.get(self.url(path)))

    def has(self, path):
        return self.client.get(self.url(path)).is_success

    def add(self, collection, name, kind="", metadata=None, **fields):
        typed = {"apiVersion": "/".join(collection.split("/")[2:4]), "kind": kind} if kind else {}
        document = typed | {"metadata": {"name": name, **(metadata or {})}} | fields
        return self.box.admin.create(self.cluster, collection, document)

    def define(self, kind, *versions, status=False, **spec):
        """Creates a CRD that stores its first version, and returns the collection of that version."""
        plural, versions = f"{kind.lower()}s", versions or ("v1",)
        common = {
            "served": True,
            "schema": {"openAPIV3Schema": ANYTHING},
            "subresources": {"status": {}} if status else {},
        }
        spec |= {"group": "example.com", "scope": "Namespaced", "names": {"plural": plural, "kind": kind}}
        spec["versions"] = [{"name": name, "storage": name == versions[0], **common} for name in versions]
        self.add(CRDS, f"{plural}.example.com", spec=spec)
        return f"/apis/example.com/{versions[0]}/namespaces/default/{plural}"

    def everything(self):
        """Every object, by its resource, namespace and name."""
        groups = self.get("/apis")["groups"]
        found, seen = {}, set()
        for api in [
            "/api/v1",
            *(f"/apis/{version['groupVersion']}" for group in groups for version in group["versions"]),
        ]:
            for resource in self.get(api)["resources"]:
                name = resource["name"] + ("" if api == "/api/v1" else "." + api.split("/")[2])
                if "list" in resource["verbs"] and name not in seen:
                    seen.add(name)
                    response = self.client.get(self.url(f"{api}/{resource['name']}")).raise_for_status()
                    for item in decode(response.content)["items"] or ():
                        found[name, item["metadata"].get("namespace", ""), item["metadata"]["name"]] = item
        return found, seen

    def delete_for(self, terminator):
        """Deletes the workspace, and waits until it is this terminator's turn."""
        self.box.admin.delete_workspace(self.name, parent=self.parent)
        wait_for(lambda: self.waits_for(terminator), "the terminator's turn")

    def waits_for(self, terminator):
        own = f"/services/terminatingworkspaces/{terminator}" + self.url(
            "/apis/core.kcp.io/v1alpha1/logicalclusters/cluster"
        )
        with self.box.client("user-1") as client:
            return client.get(own).is_success


def archiving_type(box, *, hold=True, rules=READ_ALL):
    """The terminator, which user-1 may act as. Its type can be given to a workspace."""
    terminator = box.admin.create_type(
        unique(),
        hold=hold,
        annotations={"vwgate/include-children": "true"} if hold else {},
        terminator=True,
        terminatorPermissions=rules,
        extend={"with": [{"path": "root", "name": "universal"}]},
    )
    box.admin.grant("user-1", terminator)
    return terminator


def archives_in(store):
    return json.loads(vwgate("", "archives", "list", store, "-o", "json"))["items"]


def members(path, identity=None):
    raw = path.read_bytes()
    raw = pyrage.decrypt(raw, [identity]) if identity else raw
    with tarfile.open(fileobj=io.BytesIO(zstd.decompress(raw))) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def owned_by(owner, api_version="v1", kind="ConfigMap"):
    names = {"apiVersion": owner.get("apiVersion", api_version), "kind": owner.get("kind", kind)}
    return {"ownerReferences": [names | {"name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"]}]}


def lose_the_answer(box, saboteur, piece):
    """The next request that has this piece reaches kcp, and its client gets a gateway's timeout."""

    async def fault(_request):
        del saboteur.faults[piece]
        [*_, seen] = saboteur.sent(piece)
        headers = {name: seen.headers[name] for name in ("Content-Type", "Authorization")}
        ok(box.admin.client.request(seen.method, seen.target, content=seen.body, headers=headers))
        return web.Response(status=504)

    saboteur.faults[piece] = fault
