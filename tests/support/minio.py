"""A real S3 server on loopback."""

import base64
import hashlib
import hmac
import json
import re
import secrets
import time
from contextlib import suppress

import httpx

from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.processes import Child, free_port

_REGION = "us-east-1"
_RETENTION = (
    b"<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>"
    b"<Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>"
)


class Minio:
    def __init__(self, folder):
        """`env` has keys and an endpoint, so that no library looks for either elsewhere."""
        self.address, self._user, self._secret = f"127.0.0.1:{free_port()}", "tester", secrets.token_hex(16)
        self.env = {
            "AWS_ENDPOINT": f"http://{self.address}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": _REGION,
            "AWS_ACCESS_KEY_ID": self._user,
            "AWS_SECRET_ACCESS_KEY": self._secret,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.env["AWS_ENDPOINT_URL"] = self.env["AWS_ENDPOINT_URL_S3"] = self.env["AWS_ENDPOINT"]
        settings = (f"MINIO_ROOT_USER={self._user}", f"MINIO_ROOT_PASSWORD={self._secret}", "MINIO_UPDATE=off")
        server = (find_binary("minio", "minio-server"), "server", "--quiet", f"--address={self.address}")
        places = (f"--certs-dir={folder}/certs", folder / "data")
        self.child = Child("minio", ["/usr/bin/env", *settings, "MINIO_BROWSER=off", *server, *places], folder)
        self.wait()

    def wait(self):
        def ready():
            self.child.require_running()
            with suppress(httpx.HTTPError):
                return self.request("GET", "/").is_success

        wait_for(ready, "MinIO")

    def bucket(self, *, locked=False, lockable=False):
        """Either kind keeps versions. A locked one locks each for a day."""
        name = f"b{secrets.token_hex(5)}"
        self.request(
            "PUT", f"/{name}", headers={"x-amz-bucket-object-lock-enabled": str(locked or lockable).lower()}
        ).raise_for_status()
        if locked:
            checksum = {"content-md5": base64.b64encode(hashlib.md5(_RETENTION).digest()).decode()}
            self.request("PUT", f"/{name}", "object-lock=", _RETENTION, checksum).raise_for_status()
        return name

    def let_anyone_read(self, bucket):
        allowed = {"Action": ["s3:GetObject", "s3:ListBucket"], "Resource": [f"arn:aws:s3:::{bucket}*"]}
        policy = {"Version": "2012-10-17", "Statement": [allowed | {"Effect": "Allow", "Principal": "*"}]}
        self.request("PUT", f"/{bucket}", "policy=", json.dumps(policy).encode()).raise_for_status()

    def lock(self, bucket, key):
        body = b"<LegalHold><Status>ON</Status></LegalHold>"
        checksum = {"content-md5": base64.b64encode(hashlib.md5(body).digest()).decode()}
        self.request("PUT", f"/{bucket}/{key}", "legal-hold=", body, checksum).raise_for_status()

    def keys(self, bucket):
        """Of every version, and of every mark of a deletion."""
        return sorted(re.findall("<Key>(.*?)</Key>", self.request("GET", f"/{bucket}", "versions=").text))

    def request(self, method, path, query="", body=b"", headers=None):
        """With AWS Signature Version 4, since obstore has no calls about buckets."""
        moment, payload = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), hashlib.sha256(body).hexdigest()
        headers = (headers or {}) | {"host": self.address, "x-amz-date": moment, "x-amz-content-sha256": payload}
        names, scope = ";".join(sorted(headers)), f"{moment[:8]}/{_REGION}/s3/aws4_request"
        lines = "".join(f"{name}:{headers[name]}\n" for name in sorted(headers))
        canonical = hashlib.sha256("\n".join((method, path, query, lines, names, payload)).encode()).hexdigest()
        signature = f"AWS4{self._secret}".encode()
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{canonical}"):
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self._user}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
        )
        url = f"http://{self.address}{path}" + (f"?{query}" if query else "")
        return httpx.request(method, url, content=body, headers=headers, trust_env=False)
