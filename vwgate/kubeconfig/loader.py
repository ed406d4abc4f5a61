"""Finds the kubeconfigs, merges them, picks a context and applies the flags, as client-go's clientcmd does."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from vwgate.errors import UserError
from vwgate.kubeconfig.context import FILE_KEYS, Context
from vwgate.kubeconfig.inputs import read_input
from vwgate.kubeconfig.schema import Fields, KubeconfigFile, first_document
from vwgate.kubeconfig.validation import validate

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_Entries = dict[str, dict[str, Fields]]  # by kind, then by name


@dataclass(frozen=True, kw_only=True, repr=False)
class Connection:
    """kubectl's connection flags. With none, KUBECONFIG, ~/.kube/config or the pod's service account is used."""

    kubeconfig: str | os.PathLike[str] | None = None
    context: str | None = None
    server: str | None = None
    token: str | None = None
    certificate_authority: str | os.PathLike[str] | None = None
    as_user: str | None = None
    as_groups: Sequence[str] = ()
    _in_use: list[str] = field(default_factory=list, init=False, compare=False)

    def paths(self) -> list[Path]:
        if self.kubeconfig:
            return [Path(self.kubeconfig).expanduser()]
        listed = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
        return [path for name in listed if name and (path := Path(name).expanduser()).exists()]

    def context_names(self) -> list[str]:
        return [*_merge(self.paths())[0]["context"]]

    def load(self) -> Context:
        """It stays with the context that it first found, for as long as the kubeconfig has that one.

        Otherwise `kubectl config use-context` would hand a running program another cluster's credential.
        """
        entries, current = _merge(self.paths())
        if self._in_use and (self._in_use[0] in entries["context"] or not current):
            current = self._in_use[0]
        found = Context({}, {})
        if name := self.context or current:
            found = self._chosen(entries, name)
            self._in_use[:] = [name]
        elif entries["context"] and not self.server:
            raise UserError(f"the kubeconfig has no current-context; pass --context ({', '.join(entries['context'])})")
        elif not self.server and (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
            found = _in_cluster(host)
        elif not self.server and self.kubeconfig:
            raise UserError(f"{self.kubeconfig} is empty, or its first YAML document has no contexts; write it again")
        found = self._overridden(found)
        validate(found)
        return found

    def _chosen(self, entries: _Entries, name: str) -> Context:
        context = _named(entries, "context", name)
        cluster = _named(entries, "cluster", context["cluster"]) if "cluster" in context else {}
        unneeded = self.token and str(context.get("user")) not in entries["user"]
        user = _named(entries, "user", context["user"]) if "user" in context and not unneeded else {}
        return Context(cluster, user, str(context.get("namespace", "default")))

    def _overridden(self, context: Context) -> Context:
        cluster = dict(context.cluster)
        if self.server:
            cluster.pop("tls-server-name", None)
            cluster["server"] = self.server if "://" in self.server else f"https://{self.server}"
        if self.certificate_authority:
            cluster.pop("certificate-authority-data", None)
            cluster.pop("insecure-skip-tls-verify", None)
            cluster["certificate-authority"] = str(Path(self.certificate_authority).expanduser().absolute())
        user = {"token": self.token} | context.impersonation if self.token else context.user
        flags = {"as": self.as_user, "as-groups": [*self.as_groups]}
        return Context(cluster, user | {key: value for key, value in flags.items() if value}, context.namespace)


class GatewayConnection(Connection):
    """For `vwgate serve`, which impersonates each caller. A request can impersonate only one user."""

    def load(self) -> Context:
        found = super().load()
        if found.impersonation:
            raise UserError(
                'the gateway\'s kubeconfig may not have "as", since the gateway impersonates its callers; '
                "remove it, and give the gateway a credential of its own"
            )
        return found


def _in_cluster(host: str) -> Context:
    address = f"{f'[{host}]' if ':' in host else host}:{os.environ.get('KUBERNETES_SERVICE_PORT', '443')}"
    namespace = os.environ.get("POD_NAMESPACE")
    with suppress(OSError):
        namespace = namespace or (_SERVICE_ACCOUNT / "namespace").read_text().strip()
    return Context(
        {"server": f"https://{address}", "certificate-authority": str(_SERVICE_ACCOUNT / "ca.crt")},
        {"tokenFile": str(_SERVICE_ACCOUNT / "token")},
        namespace or "default",
    )


def _merge(paths: list[Path]) -> tuple[_Entries, str]:
    """The first file to set a thing wins, and a relative path starts at the file that holds it."""
    entries: _Entries = {"cluster": {}, "user": {}, "context": {}}
    current = ""
    for path in paths:
        parsed = _parse(path)
        current = current or str(parsed.current_context or "")
        for kind, known in entries.items():
            own: dict[str, Fields] = {}
            for entry in getattr(parsed, f"{kind}s") or ():
                if (name := "" if entry.name is None else str(entry.name)) in own:
                    raise UserError(f'{path} has two {kind}s with the name "{name}"; rename or remove one')
                own[name] = _with_absolute_paths(getattr(entry, kind) or {}, path.absolute().parent)
            known.update({name: fields for name, fields in own.items() if name not in known})
    return entries, current


def _parse(path: Path) -> KubeconfigFile:
    try:
        return msgspec.convert(first_document(read_input(path), str(path)) or {}, KubeconfigFile)
    except OSError as error:
        remedy = "list several files in KUBECONFIG" if os.pathsep in str(path) else "check --kubeconfig or KUBECONFIG"
        raise UserError(f"cannot read kubeconfig {path}: {error.strerror}; {remedy}") from None
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not a kubeconfig: {error}; pass a file that kubectl accepts") from None


def _with_absolute_paths(fields: Fields, folder: Path) -> Fields:
    fields = _without_empty(fields)
    fields |= {key: _resolved(folder, fields[key]) for key in FILE_KEYS if key in fields}
    if isinstance(fields.get("exec"), dict):
        plugin = fields["exec"] = _without_empty(fields["exec"])
        if os.sep in str(plugin.get("command")):  # a bare name is looked up in PATH
            plugin["command"] = _resolved(folder, plugin["command"])
    return fields


def _resolved(folder: Path, path: object) -> str:
    if "\0" in str(path):
        raise UserError("a path in the kubeconfig has a NUL character; remove it")
    return str(path) if Path(str(path)).is_absolute() else os.path.normpath(folder / str(path))


def _without_empty(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value not in (None, "")}


def _named(entries: _Entries, kind: str, name: object) -> Fields:
    if str(name) not in entries[kind]:
        remedy = "pass one with --context" if kind == "context" else "name one of those in the context"
        known = f"it has: {', '.join(entries[kind])}; {remedy}" if entries[kind] else f"add it under {kind}s"
        raise UserError(f'the kubeconfig has no {kind} "{name}"; {known}')
    return entries[kind][str(name)]
