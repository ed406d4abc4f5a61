"""Archives a deleted workspace's ConfigMaps and Secrets to archive/<cluster>/, and then releases the workspace.

It shows the library. For real archives, which have every kind and can be restored, use `vwgate archive`.

Run it with KUBECONFIG set to a kubeconfig like the one beside this file.
"""

import json
import os
from pathlib import Path

from kubernetes_asyncio.client import ApiClient, CoreV1Api

import vwgate

controller = vwgate.Controller()


@controller.terminator("root:archive")
async def archive(workspace: vwgate.Workspace, api: ApiClient) -> None:
    core = CoreV1Api(api)
    for kind, listed in (
        ("configmaps", await core.list_config_map_for_all_namespaces()),
        ("secrets", await core.list_secret_for_all_namespaces()),
    ):
        for item in listed.items:
            path = Path("archive", workspace.cluster, item.metadata.namespace, kind, item.metadata.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(api.sanitize_for_serialization(item), indent=2))
    os.sync()  # returning releases the workspace, and then these files are the only copy


if __name__ == "__main__":
    os.umask(0o077)  # the files hold Secrets
    controller.run()
