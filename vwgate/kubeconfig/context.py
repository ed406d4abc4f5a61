"""The one cluster and user that a kubeconfig and the flags come down to."""

import base64
from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import urlsplit

from routing.apierrors import excerpt
from vwgate.errors import UserError
from vwgate.kubeconfig.inputs import named_file
from vwgate.kubeconfig.schema import AuthInfo, ClusterInfo, Fields, typed

FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_IMPERSONATION_KEYS = ("as", "as-uid", "as-groups", "as-user-extra")


@dataclass(frozen=True, repr=False)
class Context:
    """One server and one user, as the kubeconfig has them, but with every file's path made absolute."""

    cluster: Fields
    user: Fields
    namespace: str = "default"

    @cached_property
    def cluster_info(self) -> ClusterInfo:
        return typed(self.cluster, ClusterInfo, "cluster")

    @cached_property
    def auth_info(self) -> AuthInfo:
        return typed(self.user, AuthInfo, "user")

    @property
    def server(self) -> str:
        return urlsplit(self.cluster_info.server.strip())._replace(query="", fragment="").geturl().rstrip("/")

    @property
    def files(self) -> list[str]:
        return [part[key] for part in (self.cluster, self.user) for key in FILE_KEYS if key in part]

    @property
    def impersonation(self) -> Fields:
        """The user's fields that must outlast a change of credential, or the program would act with more rights."""
        return {key: self.user[key] for key in _IMPERSONATION_KEYS if self.user.get(key)}

    def at(self, server: str) -> "Context":
        """The same user at another URL. On another host or port, only the kubeconfig's own CA can vouch for that."""
        cluster = self.cluster | {"server": server}
        if urlsplit(server)[:2] != urlsplit(self.server)[:2]:
            cluster.pop("tls-server-name", None)
            has_ca = self.cluster_info.certificate_authority or self.cluster_info.certificate_authority_data
            if not has_ca or not server.startswith("https://"):
                raise UserError(
                    f"{excerpt(server)} gets no credential, since no CA in the kubeconfig can vouch for it; "
                    "use https, and add a certificate-authority"
                )
        return replace(self, cluster=cluster)

    def portable(self) -> "Context":
        """A copy with the CA's certificate embedded, for use on another machine. Keys and token files stay as paths."""
        cluster, user = dict(self.cluster), dict(self.user)
        if "tokenFile" in user:
            user.pop("token", None)
        if path := cluster.pop("certificate-authority", None):
            cluster["certificate-authority-data"] = base64.b64encode(named_file("certificate-authority", path)).decode()
        return replace(self, cluster=cluster, user=user)

    def document(self, name: str = "vwgate") -> Fields:
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": self.cluster}],
            "users": [{"name": name, "user": self.user}],
        }
