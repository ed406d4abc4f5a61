"""A TLS context that trusts and presents what Go's would for the same kubeconfig."""

import re
import ssl
import tempfile
from contextlib import suppress

from proxy.client.tls_buffers import RecordReader
from vwgate.errors import UserError
from vwgate.kubeconfig.inputs import file_or_data
from vwgate.kubeconfig.schema import ClusterInfo

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")
_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----.+?-----END [A-Z ]*PRIVATE KEY-----", re.DOTALL)


def authorities(cluster: ClusterInfo) -> bytes:
    """The PEM certificates that the cluster names. Nothing if it names none."""
    path, data = cluster.certificate_authority, cluster.certificate_authority_data
    if not (path or data):
        return b""
    usable, trial = [], ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for block in _CERTIFICATE.findall(file_or_data("certificate-authority", path, data)):
        with suppress(ssl.SSLError):  # Go skips a damaged certificate too
            trial.load_verify_locations(cadata=block.decode())
            usable.append(block + b"\n")
    if not usable:
        field = f"certificate-authority {path}" if path else "certificate-authority-data"
        raise UserError(
            f"{field} holds no whole PEM certificate; copy the CA's certificate again, from BEGIN CERTIFICATE to "
            "END CERTIFICATE, or pass its file with --certificate-authority"
        )
    return b"".join(usable)


def client_context(ca: bytes, *, insecure: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.sslobject_class = RecordReader
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in Go, trust intermediates in the CA bundle too
    context.hostname_checks_common_name = False
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif ca:
        context.load_verify_locations(cadata=ca.decode())
    else:
        context.load_default_certs()
    return context


def key_pair(certificate: bytes, key: bytes) -> bytes:
    """Both in one PEM file, without whatever else their own files hold."""
    return b"\n".join([*_CERTIFICATE.findall(certificate), *_KEY.findall(key)[:1], b""])


def present(context: ssl.SSLContext, certificate: bytes, key: bytes, fields: tuple[str, str]) -> None:
    """`fields` say where the certificate and the key came from."""
    if not _CERTIFICATE.search(certificate):
        raise UserError(f"{fields[0]} holds no whole PEM certificate; copy it again, with its BEGIN and END lines")
    try:
        with tempfile.NamedTemporaryFile(prefix="vwgate-") as file:  # Python loads a key from nothing but a file
            file.write(key_pair(certificate, key))
            file.flush()
            context.load_cert_chain(file.name, password="")
    except ssl.SSLError as error:
        if b"ENCRYPTED" in key:
            raise UserError(f"{fields[1]} is encrypted; decrypt it with `openssl pkey`") from None
        if error.reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
            raise UserError(f"{fields[0]} is too weak; have one issued with 2,048 bits or more, and SHA-256") from None
        raise UserError(
            f"{fields[1]} is not the PEM key of {fields[0]}, or one of them is damaged; copy both again, as a pair"
        ) from None
    except OSError as error:
        raise UserError(f"cannot load {fields[0]}: {error}; set TMPDIR to a folder that can be written") from None
