"""Encryption with age. Whoever writes an archive has public keys only."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pyrage

from routing.apierrors import excerpt
from vwgate.archive.layout import BadArchiveError
from vwgate.archive.spool import TemporaryStream
from vwgate.errors import UserError

PublicKeys = Sequence[pyrage.x25519.Recipient]
PrivateKeys = Sequence[pyrage.x25519.Identity]

_PRIVATE_PREFIX = "AGE-SECRET-KEY-"


def parse_recipients(keys: Iterable[str]) -> PublicKeys:
    recipients = []
    for key in keys:
        if _PRIVATE_PREFIX in key.upper():
            raise UserError("--recipient was given a private key; give its public key, which `age-keygen -y` prints")
        try:
            recipients.append(pyrage.x25519.Recipient.from_str(key.strip()))
        except pyrage.RecipientError:
            raise UserError(
                f"--recipient {excerpt(key)} is no age public key; `age-keygen -y FILE` prints one, as age1..."
            ) from None
    return recipients


def read_identities(paths: Iterable[str]) -> PrivateKeys:
    """Reads files as age-keygen writes them. No error quotes a line, since it may be a key."""
    identities = []
    for path in paths:
        try:
            lines = [line.strip() for line in Path(path).read_text(errors="replace").splitlines()]
            keys = [pyrage.x25519.Identity.from_str(line) for line in lines if line and not line.startswith("#")]
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}; check --identity") from None
        except pyrage.IdentityError:
            keys = []
        if not keys:
            raise UserError(
                f"{path} is no age identity file; give one from age-keygen, with a line {_PRIVATE_PREFIX}1..."
            )
        identities += keys
    return identities


def encrypt(plain: TemporaryStream, encrypted: TemporaryStream, recipients: PublicKeys) -> None:
    try:
        pyrage.encrypt_io(plain.reader(), encrypted, recipients)
    except (pyrage.EncryptError, OSError) as error:
        raise UserError(f"cannot encrypt the archive: {error}") from None


def decrypt(encrypted: TemporaryStream, plain: TemporaryStream, identities: PrivateKeys) -> None:
    try:
        pyrage.decrypt_io(encrypted.reader(), plain, identities)
    except (pyrage.DecryptError, OSError) as error:
        raise BadArchiveError(
            f"it cannot be decrypted ({error}); give --identity the private key of one of its recipients"
        ) from None
