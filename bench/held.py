"""Deleted workspaces that wait for two holders, so that the release of one starts no sweep."""

from concurrent.futures import ThreadPoolExecutor

from proxy.api import kcp
from routing.lifecycle import TERMINATING, Audience
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

HOLDER = Audience(TERMINATING, "root:holder")  # the second entry in status.terminators


def held_clusters(box: Sandbox, prefix: str, count: int) -> list[str]:
    admin = box.admin
    if not admin.client.get(kcp.tenancy_path(kcp.ROOT, "workspacetypes", HOLDER.type_name)).is_success:
        admin.create_type("keeper", hold=True, terminator=True)
        extend = {"with": [{"path": kcp.ROOT, "name": "keeper"}]}
        admin.grant("user-1", admin.create_type(HOLDER.type_name, hold=True, terminator=True, extend=extend))

    def held(number: int) -> str:
        cluster = admin.create_workspace(f"{prefix}-{number}", HOLDER.name)
        admin.delete_workspace(f"{prefix}-{number}")
        wait_for(lambda: controller.get(HOLDER.prefix + kcp.cluster_path(cluster)).is_success, "the holder's turn")
        return cluster

    with box.client("user-1") as controller, ThreadPoolExecutor(4) as threads:
        return [*threads.map(held, range(count))]
