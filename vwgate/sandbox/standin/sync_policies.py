"""Copies root's validating admission policies to each workspace's server.

kcp takes the policies for a bound resource from the workspace of its APIExport. For Workspaces and WorkspaceTypes that
is root.
"""

import asyncio
from contextlib import suppress

from vwgate.sandbox.standin.bootstrap import ADMISSION, OWN_LABEL, own
from vwgate.sandbox.standin.controlplane import KubeApiServer
from vwgate.sandbox.standin.informer import Informer, ListWatch
from vwgate.sandbox.standin.rest import ApiError, Doc
from vwgate.sandbox.standin.wellknown import TENANCY_GROUP

_POLICIES = f"{ADMISSION}/validatingadmissionpolicies"
_BINDINGS = f"{ADMISSION}/validatingadmissionpolicybindings"
_COPY = "copy-of-root"
_PROBE = "stand-in-probe"
_ONLY_TENANCY = {"name": "stand-in-tenancy", "expression": f"request.resource.group == '{TENANCY_GROUP}'"}
_RETRY_SECONDS = 0.5


class PolicyCopier:
    def __init__(self) -> None:
        self._originals: dict[str, Informer] = {}
        self._servers: set[KubeApiServer] = set()
        self._changed = asyncio.Event()

    async def start(self, root: KubeApiServer, tasks: asyncio.TaskGroup) -> None:
        for collection in (_POLICIES, _BINDINGS):
            self._originals[collection] = informer = Informer(root, ListWatch(collection), self._on_change)
            tasks.create_task(informer.run())
            await informer.synced.wait()
        tasks.create_task(self._copy_changes())

    async def add(self, server: KubeApiServer) -> None:
        """Returns once the server enforces the policies, so that not even its first request escapes them."""
        if self._originals[_BINDINGS].items:
            await server.until(lambda: self._copy_to(server))
            await _until_enforced(server)
        self._servers.add(server)
        self._changed.set()

    def remove(self, server: KubeApiServer) -> None:
        self._servers.discard(server)

    def _on_change(self, _event_type: str, _document: Doc) -> None:
        self._changed.set()

    async def _copy_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if not all(await asyncio.gather(*map(self._copy_to, self._servers))):
                self._changed.set()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _copy_to(self, server: KubeApiServer) -> bool:
        with suppress(ApiError):
            for collection, originals in self._originals.items():
                wanted = {name: _spec_of_copy(collection, item) for (_, name), item in originals.items.items()}
                await _make_equal(server, collection, wanted)
            return True
        return False


def _spec_of_copy(collection: str, original: Doc) -> Doc:
    spec: Doc = original["spec"]
    if collection == _BINDINGS:
        return spec
    return spec | {"matchConditions": [_ONLY_TENANCY, *spec.get("matchConditions", ())]}


async def _make_equal(server: KubeApiServer, collection: str, wanted: dict[str, Doc]) -> None:
    listed = await server.call("GET", f"{collection}?labelSelector={OWN_LABEL}={_COPY}")
    copies = {item["metadata"]["name"]: item for item in listed["items"]}
    for name in copies.keys() - wanted.keys():
        await server.delete(f"{collection}/{name}")
    for name, spec in wanted.items():
        if name not in copies:
            await server.create(collection, {"metadata": {"name": name, "labels": {OWN_LABEL: _COPY}}, "spec": spec})
        elif copies[name]["spec"] != spec:
            await server.call("PUT", f"{collection}/{name}", copies[name] | {"spec": spec})


async def _until_enforced(server: KubeApiServer) -> None:
    """A server loads policies once a second, in order. When one that was created last refuses, all are in force."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["namespaces"], "operations": ["CREATE"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"resourceNames": [_PROBE]}]},
        "validations": [{"expression": "false"}],
    }
    await server.create(_POLICIES, {"metadata": own(_PROBE), "spec": policy})
    await server.create(
        _BINDINGS, {"metadata": own(_PROBE), "spec": {"policyName": _PROBE, "validationActions": ["Deny"]}}
    )

    async def refused() -> bool:
        try:
            await server.call("POST", "/api/v1/namespaces?dryRun=All", {"metadata": {"name": _PROBE}})
        except ApiError as error:
            return error.code == 422
        return False

    await server.until(refused)
    for collection in (_BINDINGS, _POLICIES):
        await server.delete(f"{collection}/{_PROBE}")
