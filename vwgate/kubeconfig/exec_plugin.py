"""Runs a kubeconfig's exec plugin, by the protocol client.authentication.k8s.io."""

import asyncio
import atexit
import base64
import math
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import Future
from datetime import datetime
from typing import Annotated

import msgspec

from vwgate.errors import UserError
from vwgate.kubeconfig.auth_info import Secrets, bearer
from vwgate.kubeconfig.inputs import file_or_data
from vwgate.kubeconfig.schema import ClusterInfo, ExecConfig, Fields, first_document

_SIGN_IN_SECONDS = 600.0
_EARLY_SECONDS = 10.0  # so that a credential does not expire on its way to the server
_EXTENSION = "client.authentication.k8s.io/exec"

# The latest run of each plugin. The whole process shares it, so a person signs in once.
_runs: dict[bytes, Future[Secrets]] = {}
_starting = threading.Lock()


class _ExecCredentialStatus(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: _ExecCredentialStatus


async def plugin_secrets(plugin: ExecConfig, cluster: ClusterInfo, rejected: Secrets | None) -> Secrets:
    """What the plugin last gave, unless that is due for renewal or is the `rejected` one.

    The plugin runs in a thread, so a request that is cancelled does not break off a sign-in that others wait for.
    """
    described = _describe(cluster) if plugin.provide_cluster_info else None
    key = msgspec.json.encode((plugin, described))
    with _starting:
        run = _runs.get(key)
        if run is None or (run.done() and not _is_usable(run, rejected)):
            run = _runs[key] = Future()
            run.set_running_or_notify_cancel()
            threading.Thread(target=_complete, args=(run, plugin, described), daemon=True).start()
    return await asyncio.wrap_future(run)


def _is_usable(run: Future[Secrets], rejected: Secrets | None) -> bool:
    return not run.exception() and run.result() is not rejected and time.time() < run.result().renew_at


def _describe(cluster: ClusterInfo) -> Fields:
    ca = file_or_data("certificate-authority", cluster.certificate_authority, cluster.certificate_authority_data)
    fields = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(ca).decode(),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
    }
    config = next((entry.extension for entry in cluster.extensions if entry.name == _EXTENSION), None)
    return {name: value for name, value in fields.items() if value} | {"config": config}


def _complete(run: Future[Secrets], plugin: ExecConfig, cluster: Fields | None) -> None:
    try:
        run.set_result(_secrets_in(_output_of(plugin, cluster), plugin))
    except Exception as error:  # noqa: BLE001  those who wait get it
        run.set_exception(error)


def _output_of(plugin: ExecConfig, cluster: Fields | None) -> bytes:
    """Its standard error is this program's, since that is where it tells a person how to sign in."""
    name = f"the exec plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise UserError(f"{name} has interactiveMode: Always, but standard input is no terminal; run this in one")
    if not (program := shutil.which(plugin.command)):
        remedy = plugin.install_hint or "install it and make it executable, or correct exec.command"
        raise UserError(f"{name} was not found; {remedy}")
    spec = {"interactive": interactive} | ({"cluster": cluster} if cluster else {})
    request = msgspec.json.encode({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec})
    variables = {variable.name: variable.value or "" for variable in plugin.env}
    try:
        process = subprocess.Popen(
            [plugin.command, *plugin.args],
            executable=program,
            env=os.environ | variables | {"KUBERNETES_EXEC_INFO": request.decode()},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except (OSError, ValueError) as error:
        raise UserError(f"{name} cannot be started: {error}; check exec.command and exec.args") from None
    atexit.register(process.terminate)
    with process:
        try:
            output, _ = process.communicate(timeout=_SIGN_IN_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            raise UserError(f"{name} gave no credential in {_SIGN_IN_SECONDS:g} s; sign in again") from None
        finally:
            atexit.unregister(process.terminate)
    if process.returncode:
        raise UserError(f"{name} failed with exit code {process.returncode}; see what it printed, and sign in again")
    return output


def _secrets_in(output: bytes, plugin: ExecConfig) -> Secrets:
    name = f"the exec plugin {plugin.command}"
    try:
        answer = msgspec.convert(first_document(output, "it"), _ExecCredential)
    except (UserError, msgspec.ValidationError) as error:
        raise UserError(
            f"what {name} printed is no ExecCredential ({error}); it must print all else to standard error"
        ) from None
    if answer.api_version != plugin.api_version:
        raise UserError(f"{name} answered in {answer.api_version}; set exec.apiVersion to that, or update the plugin")
    status = answer.status
    certificate, key = (status.client_certificate_data or "").encode(), (status.client_key_data or "").encode()
    if bool(certificate) != bool(key) or not (status.token or certificate):
        raise UserError(f"{name} must print a status.token, or both status.clientCertificateData and clientKeyData")
    moment = status.expiration_timestamp
    expires = moment.timestamp() if moment and moment.year > 1 else math.inf  # year 1 is Go's unset time
    # Asked early, a plugin may give the same credential from its cache. That one is then used to its end.
    early = _EARLY_SECONDS if expires - time.time() > 2 * _EARLY_SECONDS else 0
    authorization = bearer(status.token, f"the token from {name}") if status.token else ""
    return Secrets(authorization, certificate, key, expires, expires - early)
