"""Certificates in the shape in which cert-manager issues them for kcp's installers."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


class Issued:
    """A certificate and its key. Without an issuer it is self-signed. Its subject may be empty."""

    def __init__(self, name, issuer=None, *, groups=(), is_ca=False, key=None):
        self.issuer, self.key = issuer, key or ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name(
            [x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, group) for group in groups]
            + ([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)] if name else [])
        )
        signer, now = (issuer or self).key, datetime.now(UTC)
        builder = (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(issuer.certificate.subject if issuer else subject)
            .public_key(self.key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(x509.BasicConstraints(is_ca, None), critical=True)
            .add_extension(x509.KeyUsage(True, *[False] * 4, is_ca, *[False] * 3), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(self.key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        )
        if not is_ca:
            names = x509.SubjectAlternativeName([x509.DNSName("localhost"), x509.IPAddress(ip_address("127.0.0.1"))])
            builder = builder.add_extension(names, critical=not subject)
        self.certificate = builder.sign(signer, hashes.SHA256())

    def authority(self, name):
        return Issued(name, self, is_ca=True)

    def issue(self, name, *groups):
        return Issued(name, self, groups=groups)

    @property
    def chain(self):
        return [self.certificate, *(self.issuer.chain if self.issuer else ())]

    @property
    def secret(self):
        """tls.crt has the chain without the root, and ca.crt has the root."""
        *below, root = (certificate.public_bytes(Encoding.PEM) for certificate in self.chain)
        key = self.key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        return {"tls.crt": b"".join(below) or root, "tls.key": key, "ca.crt": root}

    def mount(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in self.secret.items():
            (folder / name).write_bytes(data)
        return folder

    def client_context(self, folder, ca_file):
        tls = ssl.create_default_context(cafile=ca_file)
        tls.load_cert_chain(self.mount(folder) / "tls.crt", folder / "tls.key")
        return tls
