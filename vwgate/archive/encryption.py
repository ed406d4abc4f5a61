"""Encryption with age. Whoever writes an archive has public keys only."""

import codecs
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyrage

from routing.apierrors import excerpt
from vwgate.archive.layout import BadArchiveError
from vwgate.archive.spool import TemporaryStream
from vwgate.errors import UserError, without_keys

PublicKeys = Sequence[pyrage.x25519.Recipient]
PrivateKeys = Sequence[pyrage.x25519.Identity]

_PRIVATE_PREFIX = "AGE-SECRET-KEY-"
_OTHER_IDENTITIES = ("AGE-SECRET-KEY-PQ-1", "AGE-PLUGIN-")
_OTHER_RECIPIENTS = {
    r"age1(tag)?pq1": "a post-quantum key",
    r"age1[a-z0-9._+-]{1,16}1[a-z0-9]{55}": "a plugin's key",
    r"ssh-|ecdsa-": "an SSH key",
}
_MAX_KEY_FILE = 2**20


def parse_recipients(keys: Iterable[str]) -> PublicKeys:
    recipients = []
    for key in map(str.strip, keys):
        if without_keys(key) != key:
            raise UserError("--recipient was given a private key; give its public key, which `age-keygen -y` prints")
        try:
            recipients.append(pyrage.x25519.Recipient.from_str(key))
        except pyrage.RecipientError:
            if kind := next((kind for start, kind in _OTHER_RECIPIENTS.items() if re.match(start, key)), None):
                raise UserError(
                    f"--recipient {excerpt(key)} is {kind}, which vwgate cannot use; make one with plain `age-keygen`"
                ) from None
            raise UserError(
                f"--recipient {excerpt(key)} is no age public key; `age-keygen -y FILE` prints one, as age1..."
            ) from None
    return recipients


def read_identities(paths: Iterable[str]) -> PrivateKeys:
    """Reads files as age-keygen writes them. No error quotes a line, since it may be a key."""
    identities, others = [], []
    for path in paths:
        if not (lines := [(n, line) for n, line in enumerate(_lines(path), 1) if line and not line.startswith("#")]):
            raise UserError(f"{path} is no age identity file, since it has no key; give one from age-keygen")
        for number, line in lines:
            if line.startswith(_OTHER_IDENTITIES):  # vwgate encrypts to none of these
                others.append(f"line {number} of {path}")
                continue
            try:
                identities.append(pyrage.x25519.Identity.from_str(line))
            except pyrage.IdentityError:
                raise UserError(f"{path} is no age identity file: line {number} {_fault_of(line)}") from None
    if others and not identities:
        raise UserError(
            f"{others[0]} is a post-quantum or a plugin's key, which vwgate cannot use; "
            f"give a file that has a line {_PRIVATE_PREFIX}1..."
        )
    return identities


def _lines(path: str) -> list[str]:
    """Editors and shells on Windows put a mark in front, and may write UTF-16."""
    try:
        with Path(path).open("rb") as file:
            raw = file.read(_MAX_KEY_FILE)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check --identity") from None
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return [line.strip() for line in raw.decode(encoding, "replace").splitlines()]


def _fault_of(line: str) -> str:
    if line.startswith(("age-encryption.org/", "-----BEGIN AGE ENCRYPTED")):
        return "shows that it is encrypted; pass --identity <(age --decrypt FILE)"
    if line.upper().startswith(_PRIVATE_PREFIX):
        return "has a key that is cut short or mistyped; copy it again"
    if line.startswith("age1"):
        return f"has a public key; give the file that has {_PRIVATE_PREFIX}1..."
    return f"is neither a comment nor a key that starts with {_PRIVATE_PREFIX}1; remove it, or put # in front"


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
