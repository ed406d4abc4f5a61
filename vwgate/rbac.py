"""The least RBAC that a controller needs. It belongs in the workspace that has its WorkspaceType."""

from typing import Any

from routing.lifecycle import Audience

_GROUP = "rbac.authorization.k8s.io"


def controller_rbac(audience: Audience, user: str) -> list[dict[str, Any]]:
    verb = audience.lifecycle.verb
    role = f"{verb}-{audience.type_name}"
    rules = [
        {
            "apiGroups": ["tenancy.kcp.io"],
            "resources": ["workspacetypes"],
            "resourceNames": [audience.type_name],
            "verbs": [verb, "get"],  # the type has its cluster's name, and the gateway's URL
        },
        {"nonResourceURLs": ["/"], "verbs": ["access"]},
    ]
    binding = {
        # One binding for each user, so that granting a second does not withdraw the first.
        "metadata": {"name": f"{role}-{user}".replace("/", "-").replace("%", "-")},
        "roleRef": {"apiGroup": _GROUP, "kind": "ClusterRole", "name": role},
        "subjects": [{"apiGroup": _GROUP, "kind": "User", "name": user}],
    }
    return [
        {"apiVersion": f"{_GROUP}/v1", "kind": "ClusterRole", "metadata": {"name": role}, "rules": rules},
        {"apiVersion": f"{_GROUP}/v1", "kind": "ClusterRoleBinding", **binding},
    ]
