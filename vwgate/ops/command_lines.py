"""Command lines to paste, which reach the same server as the same user as the command that prints them."""

import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from vwgate.kubeconfig import Connection

# Output gets pasted into tickets, so a token is never repeated. Without the variable, the shell stops and says so.
_TOKEN_FLAG = '--token="${TOKEN:?set it to your token}"'


@dataclass(frozen=True)
class CommandLines:
    connection: Connection
    url: str  # for kubectl, which does not look for the gateway
    server_name: str = ""  # kubectl forgets the kubeconfig's tls-server-name when it is given --server
    sees_holds: bool = True  # a terminator's endpoint is the gateway's
    has_recycle_bin: bool = True  # the gateway's own API can be reached

    def recycle_bin(self, *words: str) -> str:
        """undelete, purge or legal-hold. Empty if it could not work."""
        return self.vwgate(*words) if self.has_recycle_bin else ""

    def vwgate(self, *words: str) -> str:
        return vwgate_line(self.connection, *words)

    def kubectl(self, cluster: str, *words: str) -> str:
        flags = {"--server": f"{self.url}/clusters/{cluster}", "--tls-server-name": self.server_name}
        return _line(self.connection, ["kubectl", *words], flags)

    def raw_edit(self, cluster: str, path: str, jq_filter: str, subresource: str = "") -> str:
        """For a change that kubectl patch cannot make. It needs no discovery."""
        raw = f"--raw={urlsplit(self.url).path}{path}"
        write = self.kubectl(cluster, "replace", raw + subresource, "--validate=false", "-f", "-")
        return f"{self.kubectl(cluster, 'get', raw)} | {_join(['jq', jq_filter])} | {write}"


def vwgate_line(connection: Connection, *words: str) -> str:
    return _line(connection, ["vwgate", *words], {"--server": connection.server})


def _line(connection: Connection, words: list[str], more: Mapping[str, str | None]) -> str:
    """KUBECONFIG is spelt out too, since it may have been set for one command alone."""
    authority = connection.certificate_authority
    named = connection.kubeconfig or os.environ.get("KUBECONFIG")
    files = [str(path.absolute()) for path in connection.paths()] if named else []
    flags = {
        "--kubeconfig": files[0] if len(files) == 1 else None,
        "--context": connection.context,
        "--certificate-authority": authority and str(Path(authority).absolute()),
        "--as": connection.as_user,
        **more,
    }
    groups = (f"--as-group={group}" for group in connection.as_groups)
    line = _join([*words, *(f"{flag}={value}" for flag, value in flags.items() if value), *groups])
    variable = f"KUBECONFIG={_join([os.pathsep.join(files)])} " if len(files) > 1 else ""
    return variable + line + (f" {_TOKEN_FLAG}" if connection.token else "")


def _join(words: Iterable[str]) -> str:
    return " ".join(shlex.quote(word) if word.isprintable() else _escaped(word) for word in words)


def _escaped(word: str) -> str:
    """A control character would act on the terminal, so the shell's $'...' spells it out."""
    return "$'" + "".join(c if c.isprintable() and c not in "\\'" else _octal(c) for c in word) + "'"


def _octal(character: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
