"""Which CA vouches for a client, and which for a front-proxy.

cert-manager, as kcp's installers use it, puts every CA under one root. A front-proxy may name any user, so its CA is
never trusted through that root, nor is any other CA below it.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from authz.authentication import Peer


class AmbiguousAuthorityError(Exception):
    """Nothing would tell a client's certificate from the front-proxy's."""


class Authorities:
    """A CA is known by its public key, so one that has been renewed is still the same CA."""

    def __init__(self, clients: Sequence[x509.Certificate], proxies: Sequence[x509.Certificate]) -> None:
        self.certificates = [*clients, *proxies]
        self._clients = clients
        # A CA's file often carries its parents too. They are its chain, and not further CAs of the front-proxy.
        self._proxies = [ca for ca in proxies if not _has_signed([ca], proxies)]
        self._client_keys, self._proxy_keys = frozenset(map(_key, clients)), frozenset(map(_key, self._proxies))

    def peer(self, chain: Sequence[bytes]) -> Peer:
        """`chain` is what TLS has verified, in DER, with the client's own certificate first."""
        keys = [*map(_key_in, chain)]
        return Peer(
            *_subject(chain[0]),
            by_client_ca=not self._client_keys.isdisjoint(keys),
            by_requestheader_ca=not self._proxy_keys.isdisjoint(keys[:2]),
            below_requestheader_ca=not self._proxy_keys.isdisjoint(keys[2:]),
        )

    def check(self, *, has_allowed_names: bool) -> list[str]:
        """Raises if any client could pass for the front-proxy. Returns a warning for each lesser risk."""
        warnings = []
        if not self._client_keys.isdisjoint(self._proxy_keys):
            same = "--client-ca-file and --requestheader-client-ca-file have the same CA"
            remedy = "give the front-proxy a CA of its own; from a cert-manager Secret, use tls.crt and not ca.crt"
            if not has_allowed_names:
                raise AmbiguousAuthorityError(
                    f"{same}, so any client could name any user; set --requestheader-allowed-names, or {remedy}"
                )
            warnings.append(f"{same}, so a client that is given an allowed name can name any user; {remedy}")
        elif self._proxies and not has_allowed_names:
            warnings.append(
                "every certificate from the CA in --requestheader-client-ca-file can name any user; set "
                "--requestheader-allowed-names, or make sure that this CA signs only proxies"
            )
        if _has_signed(self._proxies, self._clients):
            warnings.append(
                "--requestheader-client-ca-file has a root that the client CA shares; name the CA that issued the "
                "front-proxy's certificate, which in a cert-manager Secret is tls.crt and not ca.crt"
            )
        if _has_signed(self._clients, self._proxies):
            warnings.append(
                "--client-ca-file has a root that the front-proxy's CA shares, so every CA below that root can sign "
                "for any user; name only the client CA, which in a cert-manager Secret comes first in tls.crt"
            )
        for flag, named in (("--client-ca-file", self._clients), ("--requestheader-client-ca-file", self._proxies)):
            if any(map(_is_leaf, named)):
                warnings.append(
                    f"{flag} has a certificate that is not a CA; name the CA that issued it. If the chart mounts that "
                    "file from a Secret whose CA is ca.crt, set clientCAKey or frontProxyCAKey to ca.crt"
                )
        return warnings


def _is_leaf(certificate: x509.Certificate) -> bool:
    try:
        return not certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    except (x509.ExtensionNotFound, x509.DuplicateExtension, ValueError):  # OpenSSL accepts such CAs
        return False


def _has_signed(parents: Iterable[x509.Certificate], children: Sequence[x509.Certificate]) -> bool:
    return any(_is_parent(parent, child) for parent in parents for child in children)


def _is_parent(parent: x509.Certificate, child: x509.Certificate) -> bool:
    try:
        child.verify_directly_issued_by(parent)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return _key(parent) != _key(child)


def _key(certificate: x509.Certificate) -> bytes:
    return certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


@lru_cache(maxsize=512)
def _key_in(certificate: bytes) -> bytes:
    return _key(x509.load_der_x509_certificate(certificate))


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
