"""An identity, and the headers that carry it to the backend."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from routing.apierrors import StatusError, excerpt
from routing.lifecycle import LIFECYCLES
from routing.route import is_cluster

ANONYMOUS = "system:anonymous"
MASTERS = "system:masters"
AUTHENTICATED = "system:authenticated"
CLUSTER_EXTRA = "authentication.kcp.io/cluster-name"
LIFECYCLE_GROUPS = tuple(lifecycle.group_prefix for lifecycle in LIFECYCLES)

# HTTP strips spaces around a header's value and ends it at a line break. kcp would read such a name as a different one.
_UNSENDABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]|\A | \Z")
_KEY_BYTES = frozenset(b"abcdefghijklmnopqrstuvwxyz0123456789-._")


class User(NamedTuple):
    name: str
    uid: str = ""
    groups: tuple[str, ...] = ()
    extra: tuple[tuple[str, tuple[str, ...]], ...] = ()
    impersonator: "User | None" = None  # who really calls; the backend is never told

    @classmethod
    def of(
        cls, name: str, uid: str = "", groups: Iterable[str] = (), extra: Mapping[str, Iterable[str]] | None = None
    ) -> Self:
        """Builds a user from outside input, without any lifecycle groups: only the gateway may add one of those."""
        return cls(
            name,
            uid,
            tuple(dict.fromkeys(group for group in groups if group and not group.startswith(LIFECYCLE_GROUPS))),
            tuple(sorted((key, tuple(values or ())) for key, values in (extra or {}).items())),
        )

    @classmethod
    def from_user_info(cls, info: Mapping[str, Any]) -> Self:
        return cls.of(info.get("username") or "", info.get("uid") or "", info.get("groups") or (), info.get("extra"))

    @property
    def real(self) -> "User":
        return self.impersonator or self

    @property
    def attribution(self) -> str:
        """How a record of who did something names this user."""
        return f"{self.name} (impersonated by {self.impersonator.name})" if self.impersonator else self.name

    @property
    def account_cluster(self) -> str:
        """The cluster that has this service account. Empty for any other user."""
        match dict(self.extra).get(CLUSTER_EXTRA):
            case (cluster,) if self.name.startswith("system:serviceaccount:") and is_cluster(cluster):
                return cluster
        return ""

    def user_info(self) -> dict[str, Any]:
        return {"username": self.name, "uid": self.uid, "groups": self.groups, "extra": dict(self.extra)}

    def with_group(self, group: str) -> Self:
        return self if group in self.groups else self._replace(groups=(*self.groups, group))

    def without_group(self, group: str) -> Self:
        return self._replace(groups=tuple(g for g in self.groups if g != group)) if group in self.groups else self

    def without_groups(self, patterns: Collection[str]) -> Self:
        """A pattern is a group's name, or a prefix and a star."""
        prefixes = tuple(pattern[:-1] for pattern in patterns if pattern.endswith("*"))
        return self._replace(groups=tuple(g for g in self.groups if g not in patterns and not g.startswith(prefixes)))


def impersonation_headers(user: User) -> list[tuple[str, str]]:
    """The headers that impersonate this user. An empty name is refused: the request would run as the gateway itself."""
    if not user.name:
        raise StatusError(403, "the identity has no user name; use a credential that has one")
    headers = [("Impersonate-User", user.name)]
    if user.uid:
        headers.append(("Impersonate-Uid", user.uid))
    headers += (("Impersonate-Group", group) for group in user.groups)
    headers += ((f"Impersonate-Extra-{_encode_key(key)}", value) for key, values in user.extra for value in values)
    for _, value in headers:
        if _UNSENDABLE.search(value):
            raise StatusError(
                403, f"the identity holds {excerpt(value)}, which a header cannot carry unchanged; have it renamed"
            )
    return headers


def _encode_key(key: str) -> str:
    # Capitals are encoded too: the backend converts a header's name to lower case before it decodes it.
    return "".join(chr(byte) if byte in _KEY_BYTES else f"%{byte:02X}" for byte in key.encode(errors="surrogatepass"))
