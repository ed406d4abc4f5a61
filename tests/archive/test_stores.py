"""Stores as operators have them: shared with other files, read-only, behind a private CA, or not quite S3."""

import http.client
import os
import ssl
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import obstore
import pytest
import trustme

from tests.support.stores import put
from vwgate.archive.store.catalog import list_archives
from vwgate.archive.store.folder import Folder
from vwgate.archive.store.search import find_archives
from vwgate.errors import UserError


@pytest.fixture
def bucket(minio, monkeypatch):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return minio.bucket()


@pytest.fixture
def relay(minio, bucket, monkeypatch):
    """Puts a server before MinIO. `change` gets a request and a function that sends it on, and returns the answer."""
    servers = []

    def start(change=lambda _, send: send(), ca=None):
        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))

                def send():
                    connection = http.client.HTTPConnection(minio.address)
                    connection.request(self.command, self.path, body, dict(self.headers))
                    with connection.getresponse() as response:
                        return response.status, {k.lower(): v for k, v in response.getheaders()}, response.read()

                if answer := change(self, send):
                    status, headers, text = answer
                    self.send_response_only(status)
                    for header in (headers | ({} if self.command == "HEAD" else {"content-length": len(text)})).items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(text)

            do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = answer  # noqa: N815

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if ca:
            ca.issue_cert("127.0.0.1").configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, f"http{'s' * bool(ca)}://127.0.0.1:{server.server_port}")

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


async def assert_works(url):
    await Folder(url).check_writable()
    await Folder(url).check_writable()
    stored = await put(Folder(url), "acme", "root:acme")
    await assert_listed(url, stored)
    for key in (stored.key, f"{stored.key}.json"):
        await Folder(url).delete(key)
    assert await list_archives(Folder(url)) == ([], [])


async def assert_listed(url, stored):
    found, problems = await list_archives(Folder(url))
    assert ([one.key for one in found], problems) == ([stored.key], [])
    assert [one.key for one in (await find_archives(Folder(url), "root:acme")).own] == [stored.key]


async def test_a_disk_with_the_files_of_others(tmp_path, monkeypatch):
    stored = await put(Folder(str(tmp_path)), "acme", "root:acme")
    name = stored.key.removeprefix("acme/")
    for odd in ("Icon\r", "acme/Icon\r", "_paths/Icon\r", f"acme/._{name}", f"acme/._{name}.json", "\udcff", "notes"):
        (tmp_path / odd).write_text("x")
    (tmp_path / "dangling").symlink_to("nowhere")
    closed, scandir = [tmp_path / "lost+found"], os.scandir
    closed[0].mkdir()

    def as_another_user(path):  # the tests may run as root, whom no mode keeps out
        if str(path) in map(str, closed):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    await assert_listed(str(tmp_path), stored)
    closed.append(tmp_path / "root")
    closed[1].mkdir()
    with pytest.raises(UserError, match=r"cannot list .*Permission denied"):
        await list_archives(Folder(str(tmp_path)))


@pytest.mark.parametrize("odd", ["kcp//a", "kcp/acme//a.tar.zst", "kcp/Icon&#13;", "kcp/../a"])
async def test_a_bucket_with_a_key_that_obstore_cannot_parse(bucket, relay, odd):
    """MinIO does not take such keys, and AWS does."""
    stored = await put(Folder(f"s3://{bucket}/kcp"), "acme", "root:acme")
    listed = f"<Contents><Key>{odd}</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"

    def add(_, send):
        status, headers, text = send()
        return status, headers, text.replace(b"</ListBucketResult>", f"{listed}</ListBucketResult>".encode())

    relay(add)
    await assert_listed(f"s3://{bucket}/kcp", stored)


async def test_a_credential_that_can_only_read_is_refused_at_start(minio, bucket, monkeypatch):
    await Folder(f"s3://{bucket}").check_writable()
    minio.let_anyone_read(bucket)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert await list_archives(Folder(f"s3://{bucket}")) == ([], [])
    with pytest.raises(UserError, match=r"cannot use .*403"):
        await Folder(f"s3://{bucket}").check_writable()


async def test_a_server_without_conditional_writes_or_versions(bucket, relay, monkeypatch):
    relay(lambda one, send: (501, {}, b"") if "if-none-match" in one.headers or "?versions" in one.path else send())
    with pytest.raises(UserError, match="set AWS_CONDITIONAL_PUT=disabled"):
        await Folder(f"s3://{bucket}").check_writable()
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    await assert_works(f"s3://{bucket}")


@pytest.mark.parametrize("instead", [None, (500, {}, b"")], ids=["cut-off", "an-error"])
async def test_a_write_whose_answer_is_lost(bucket, relay, instead):
    seen = set()

    def lose(request, send):
        answer = send()
        if request.command == "PUT" and request.path not in seen:
            seen.add(request.path)
            return instead
        return answer

    relay(lose)
    await assert_works(f"s3://{bucket}")
    assert len(seen) == 4


async def test_a_private_ca(bucket, relay, monkeypatch, tmp_path):
    relay(ca=(ca := trustme.CA()))
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    with pytest.raises(UserError, match=r"TLS certificate is not trusted.*AWS_CA_BUNDLE"):
        await Folder(f"s3://{bucket}").check_writable()
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with pytest.raises(UserError, match="check AWS_CA_BUNDLE"):
        await Folder(f"s3://{bucket}").check_writable()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    await assert_works(f"s3://{bucket}")


async def test_a_profile(minio, bucket, monkeypatch, tmp_path):
    (tmp_path / "config").write_text(
        "[profile backups]\n"
        + "".join(
            f"{name.lower().removeprefix('aws_' * ('KEY' not in name))} = {minio.env[name]}\n"
            for name in ("AWS_REGION", "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
        )
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", minio.env["AWS_ENDPOINT"])  # should the profile be ignored
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_PROFILE", "backups")
    await assert_works(f"s3://{bucket}")
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(UserError, match=r"profile \(typo\) could not be found"):
        await Folder(f"s3://{bucket}").check_writable()


def test_an_endpoint_that_has_the_bucket_s_name(bucket, monkeypatch):
    """Nothing is sent. Deletions must go where obstore's requests do."""
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, f"http://{bucket}.localhost:1")
    folder = Folder(f"s3://{bucket}")
    ours = folder._bucket._client.generate_presigned_url("delete_object", {"Bucket": bucket, "Key": "a"})
    assert ours.partition("?")[0] == obstore.sign(folder._store, "GET", "a", timedelta(1)).partition("?")[0]
