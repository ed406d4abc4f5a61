"""Gives a command under `vwgate run` the credential that its controller signed in for, in files that stay current."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from routing.apierrors import StatusError
from vwgate.kubeconfig import Context, KubeconfigCredentialSource
from vwgate.kubeconfig.certificates import key_pair

_RENEW_SECONDS = 1.0


class LentCredential:
    """Left to itself, the command would have a person sign in again, with no terminal to do it in.

    It would also use up a refresh token, and save the next one in a kubeconfig that is deleted after the run.
    """

    def __init__(self, credentials: KubeconfigCredentialSource, folder: Path) -> None:
        self._credentials = credentials
        self._token, self._pair = folder / "token", folder / "client.pem"
        user = credentials.context.auth_info
        self._is_needed = bool(user.plugin or user.auth_provider)

    def context(self) -> Context:
        context, user = self._credentials.context.portable(), {}
        if not self._is_needed:
            return context
        if self._token in (files := self._files()):
            user["tokenFile"] = str(self._token)
        if self._pair in files:
            user["client-certificate"] = user["client-key"] = str(self._pair)
        return replace(context, user=user | context.impersonation)

    def write(self) -> None:
        for path, content in self._files().items():
            if not path.exists() or path.read_bytes() != content:
                draft = path.with_suffix(".new")
                draft.touch(mode=0o600)
                draft.write_bytes(content)
                draft.replace(path)

    async def keep_current(self) -> None:
        while self._is_needed:
            await asyncio.sleep(_RENEW_SECONDS)
            # The source logs a renewal that fails, and the folder goes as soon as the command has ended.
            with suppress(StatusError, FileNotFoundError):
                await self._credentials.current()
                self.write()

    def _files(self) -> dict[Path, bytes]:
        secrets, files = self._credentials.secrets, {}
        if self._is_needed and secrets.certificate:
            files[self._pair] = key_pair(secrets.certificate, secrets.key)
        if self._is_needed and secrets.authorization.startswith("Bearer "):
            files[self._token] = secrets.authorization.removeprefix("Bearer ").encode()
        return files
