"""The serving certificate and the client CAs, reloaded when their files change."""

import asyncio
import ssl
from dataclasses import astuple, dataclass
from functools import lru_cache
from pathlib import Path

import structlog
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from authz.authentication import Peer
from proxy.client.credentials import fingerprint
from proxy.client.tls_buffers import RecordReader

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class TlsFiles:
    cert: str
    key: str
    client_ca: str | None = None
    requestheader_ca: str | None = None


def read_secret(path: str | None) -> str:
    return b"".join(filter(None, fingerprint([path]))).decode("utf-8-sig", "replace").strip()


class UnusableTlsFilesError(Exception):
    """The files cannot be loaded at start. After that, the old ones stay in use instead."""


class ServingTls:
    def __init__(self, files: TlsFiles) -> None:
        self._files = files
        self._seen = fingerprint(astuple(files))
        try:
            self._load()
        except (OSError, ValueError) as error:
            raise UnusableTlsFilesError(error) from error
        self.context = self._current  # the listener keeps this one, and each handshake switches to the latest
        self.context.sni_callback = self._choose

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            if (seen := fingerprint(astuple(self._files))) != self._seen:
                self._seen = seen
                try:
                    self._load()
                    log.info("serving certificates reloaded")
                except (OSError, ValueError) as error:  # the key and the certificate may be between two writes
                    log.warning("serving certificates cannot be loaded; the old ones stay in use", error=str(error))

    def peer(self, request: web.BaseRequest) -> Peer | None:
        """The client's certificate, checked against the current CAs, so removing a CA affects open connections."""
        if not (self._client_cas or self._proxy_cas) or (connection := request.get_extra_info("ssl_object")) is None:
            return None
        # SSLObject.get_verified_chain is public only from Python 3.13.
        chain = [ssl.PEM_cert_to_DER_cert(c.public_bytes()) for c in connection._sslobj.get_verified_chain() or ()]
        if not chain:
            return None
        return Peer(
            *_subject(chain[0]),
            by_client_ca=not self._client_cas.isdisjoint(chain),
            by_requestheader_ca=not self._proxy_cas.isdisjoint(chain),
        )

    def _choose(self, connection: ssl.SSLObject, _name: str | None, _context: ssl.SSLContext) -> None:
        connection.context = self._current

    def _load(self) -> None:
        files = self._files
        client_cas, proxy_cas = _bundle(files.client_ca), _bundle(files.requestheader_ca)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.sslobject_class = RecordReader
        context.set_alpn_protocols(["http/1.1"])
        context.load_cert_chain(files.cert, files.key, password="")
        if client_cas or proxy_cas:
            context.load_verify_locations(cadata=b"".join(client_cas | proxy_cas))
            context.verify_mode = ssl.CERT_OPTIONAL
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            # A resumed session has no certificate chain, and `peer` needs one.
            context.options |= ssl.OP_NO_TICKET
            context.num_tickets = 0
        self._current, self._client_cas, self._proxy_cas = context, client_cas, proxy_cas


@lru_cache(maxsize=256)
def _subject(certificate: bytes) -> tuple[str, tuple[str, ...], float]:
    leaf = x509.load_der_x509_certificate(certificate)
    names = leaf.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    groups = leaf.subject.get_attributes_for_oid(x509.NameOID.ORGANIZATION_NAME)
    return (
        str(names[-1].value) if names else "",
        tuple(str(o.value) for o in groups),
        leaf.not_valid_after_utc.timestamp(),
    )


def _bundle(path: str | None) -> frozenset[bytes]:
    certificates = x509.load_pem_x509_certificates(Path(path).read_bytes()) if path else ()
    return frozenset(certificate.public_bytes(Encoding.DER) for certificate in certificates)
