"""What obstore cannot do on S3, through botocore: profiles, odd keys, and the versions of a file.

botocore is slow to import, so only a command that meets one of these pays for it.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from obstore.store import S3Store

from vwgate.errors import UserError

# obstore reads these from the environment only if it is given no other.
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "timeout", "connect_timeout", "read_timeout"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes"),
)


def open_store(url: str, **options: Any) -> S3Store:
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        try:
            pem = Path(bundle).expanduser().read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {bundle}: {error.strerror}; check AWS_CA_BUNDLE") from None
        if b"-----BEGIN CERTIFICATE-----" not in pem:
            raise UserError(f"{bundle} has no certificate in PEM; check AWS_CA_BUNDLE")
        given = {name: value for name in _CLIENT_OPTIONS if (value := os.environ.get(f"AWS_{name.upper()}"))}
        options["client_options"] = given | {"root_certificate": pem}
    if os.environ.get("AWS_PROFILE") and not os.environ.get("AWS_ACCESS_KEY_ID"):
        options |= _from_profile()
    # A bucket with Object Lock takes only uploads that have a checksum.
    return S3Store.from_url(url, checksum_algorithm="SHA256", **options)


def _from_profile() -> dict[str, Any]:
    import botocore.session

    with _as_os_error():
        session = botocore.session.Session()
        meta, credentials = session.create_client("s3", **_settings()).meta, session.get_credentials()
    if credentials is None:
        raise UserError("the profile in AWS_PROFILE has no credentials; log in, or set AWS_ACCESS_KEY_ID")

    def provide() -> dict[str, Any]:
        now = credentials.get_frozen_credentials()  # botocore renews them when they have under 15 minutes left
        keys = {"access_key_id": now.access_key, "secret_access_key": now.secret_key, "token": now.token}
        return keys | {"expires_at": datetime.now(UTC) + timedelta(minutes=10)}

    options = {"credential_provider": provide, "region": meta.region_name.replace("aws-global", "us-east-1")}
    return options | ({} if meta.endpoint_url.endswith(".amazonaws.com") else {"endpoint": meta.endpoint_url})


def _settings(bucket: str = "") -> dict[str, Any]:
    """botocore does not read these variables, and obstore does."""
    from botocore.config import Config

    variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    endpoint = next(filter(None, map(os.environ.get, variables)), None)
    settings: dict[str, Any] = {"endpoint_url": endpoint, "region_name": os.environ.get("AWS_REGION")}
    if _is_on("AWS_ALLOW_INVALID_CERTIFICATES"):
        settings["verify"] = False
    if bucket and endpoint and _is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):  # the endpoint then has the bucket's name
        settings["endpoint_url"] = endpoint.replace(f"://{bucket}.", "://", 1)
        settings["config"] = Config(s3={"addressing_style": "virtual"})
    return settings


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


class S3Bucket:
    """Its calls block, and raise OSError."""

    def __init__(self, url: str) -> None:
        self._name, _, top = url.removeprefix("s3://").partition("/")
        self._top = f"{top}/" if top else ""
        self._made: Any = None
        self._making = threading.Lock()

    def listing(self, prefix: str, delimiter: str = "") -> Iterator[tuple[str, int, float]]:
        """Keys with their sizes and times. With a delimiter, also folders."""
        for page in self._pages("list_objects_v2", prefix, **({"Delimiter": delimiter} if delimiter else {})):
            for found in page.get("Contents", ()):
                yield found["Key"].removeprefix(self._top), found["Size"], found["LastModified"].timestamp()
            for found in page.get("CommonPrefixes", ()):
                yield found["Prefix"].removeprefix(self._top).removesuffix("/"), 0, 0

    def versions(self, prefix: str) -> list[tuple[str, str]]:
        """Keys with their versions' names. Those that only mark a deletion come last."""
        try:
            pages = [*self._pages("list_object_versions", prefix)]
        except _UnservedCallError:
            return []
        listed = (found for part in ("Versions", "DeleteMarkers") for page in pages for found in page.get(part, ()))
        return [(found["Key"].removeprefix(self._top), found["VersionId"]) for found in listed]

    def delete_versions(self, key: str) -> bool:
        """False if it has none. A plain DELETE would only hide one that has, and Object Lock would not refuse that."""
        versions = [version for found, version in self.versions(key) if found == key]
        with _as_os_error():
            for version in versions:
                self._client.delete_object(Bucket=self._name, Key=self._top + key, VersionId=version)
        return bool(versions)

    def _pages(self, call: str, prefix: str, **more: str) -> Iterator[dict[str, Any]]:
        with _as_os_error():
            yield from self._client.get_paginator(call).paginate(Bucket=self._name, Prefix=self._top + prefix, **more)

    @property
    def _client(self) -> Any:
        import botocore.session

        with self._making:
            self._made = self._made or botocore.session.Session().create_client("s3", **_settings(self._name))
        return self._made


@contextmanager
def _as_os_error() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        if isinstance(error, ClientError) and error.response["ResponseMetadata"]["HTTPStatusCode"] == 501:
            raise _UnservedCallError(error) from None
        raise OSError(error) from None


class _UnservedCallError(OSError):
    """The server answered 501, as those do that keep no versions."""
