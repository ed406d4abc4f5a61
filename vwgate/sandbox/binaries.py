"""Finds etcd, kube-apiserver and kubectl, or installs them once from conda-forge."""

import asyncio
import fcntl
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

from vwgate.errors import UserError

_SERVER = "kubernetes-server=1.34"
_PACKAGES = {
    "etcd": "etcd",
    "kube-apiserver": _SERVER,
    "kube-controller-manager": _SERVER,
    "kubectl": "kubernetes-client=1.34",
}


def find_binary(name: str, package: str | None = None) -> str:
    """From KUBEBUILDER_ASSETS or PATH, else from the user's cache folder."""
    for folder in (os.environ.get("KUBEBUILDER_ASSETS"), os.environ.get("PATH")):
        if folder and (found := shutil.which(name, path=folder)):
            return str(Path(found).absolute())
    package = package or _PACKAGES[name]
    prefix = platformdirs.user_cache_path("vwgate") / package.replace("=", "-")
    prefix.mkdir(parents=True, exist_ok=True)
    with prefix.with_name(f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (installed := prefix / ".installed").exists():
            print(f"Installing {package} from conda-forge into {prefix} ...", file=sys.stderr)
            with ThreadPoolExecutor(1) as thread:  # the caller may have an event loop running
                thread.submit(asyncio.run, _install(package, prefix)).result()
            installed.touch()
    return str(prefix / "bin" / name)


async def _install(package: str, prefix: Path) -> None:
    import rattler
    from rattler.exceptions import GatewayError, InstallerError, SolverError

    try:
        records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)
    except SolverError as error:
        raise UserError(
            f"conda-forge has no {package} for this platform ({str(error).splitlines()[0]}); run a real kcp with "
            "--kcp PATH, or put the program on PATH"
        ) from None
    except (GatewayError, InstallerError) as error:
        raise UserError(
            f"cannot install {package} from conda-forge ({str(error).splitlines()[0]}); check the network, "
            "put the program on PATH, or run a real kcp with --kcp PATH"
        ) from None
