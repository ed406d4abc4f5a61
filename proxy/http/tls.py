"""The serving certificate and the client CAs, reloaded when their files change."""

import asyncio
import ssl
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

import structlog
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from authz.authentication import Peer
from authz.authorities import AmbiguousAuthorityError, Authorities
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


class _ClientConnection(RecordReader):
    @cached_property
    def chain(self) -> list[bytes]:
        # SSLObject.get_verified_chain is public only from Python 3.13.
        verified = self._sslobj.get_verified_chain()  # type: ignore[attr-defined]
        return [ssl.PEM_cert_to_DER_cert(certificate.public_bytes()) for certificate in verified or ()]


class ServingTls:
    def __init__(self, files: TlsFiles, *, has_allowed_names: bool, http2: bool = True) -> None:
        self._protocols = ["h2", "http/1.1"] if http2 else ["http/1.1"]
        self._files, self._has_allowed_names = files, has_allowed_names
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
                except (OSError, ValueError, AmbiguousAuthorityError) as error:  # it may be between two writes
                    log.warning("serving certificates cannot be loaded; the old ones stay in use", error=str(error))

    def peer(self, request: web.BaseRequest) -> Peer | None:
        """The client's certificate, checked against the current CAs, so removing a CA affects open connections."""
        if not self._authorities.certificates or (connection := request.get_extra_info("ssl_object")) is None:
            return None
        return self._authorities.peer(connection.chain) if connection.chain else None

    def _choose(self, connection: ssl.SSLObject, _name: str | None, _context: ssl.SSLContext) -> None:
        connection.context = self._current

    def _load(self) -> None:
        files = self._files
        authorities = Authorities(_bundle(files.client_ca), _bundle(files.requestheader_ca))
        warnings = authorities.check(has_allowed_names=self._has_allowed_names)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION  # HTTP/2 forbids it, and the client's certificate is read once
        context.sslobject_class = _ClientConnection
        context.set_alpn_protocols(self._protocols)
        context.load_cert_chain(files.cert, files.key, password="")
        if authorities.certificates:
            context.load_verify_locations(
                cadata=b"".join(ca.public_bytes(Encoding.DER) for ca in authorities.certificates)
            )
            context.verify_mode = ssl.CERT_OPTIONAL
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            # A resumed session has no certificate chain, and `peer` needs one.
            context.options |= ssl.OP_NO_TICKET
            context.num_tickets = 0
        self._current, self._authorities = context, authorities
        for warning in warnings:
            log.warning(warning)


def _bundle(path: str | None) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates(Path(path).read_bytes()) if path else []
