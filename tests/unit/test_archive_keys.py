"""Keys as users save and type them. No message has a private one."""

import pyrage
import pytest
from click.testing import CliRunner

from vwgate.archive.encryption import parse_recipients, read_identities
from vwgate.cli import main
from vwgate.errors import UserError

IDENTITY = pyrage.x25519.Identity.generate()
KEY, PUBLIC = str(IDENTITY), str(IDENTITY.to_public())
QUANTUM, PLUGIN = "AGE-SECRET-KEY-PQ-1" + "Q" * 58, "AGE-PLUGIN-YUBIKEY-1" + "Q" * 30


@pytest.mark.parametrize(
    "raw",
    [
        pytest.param(f"{QUANTUM}\n{KEY}\n{PLUGIN}\n".encode(), id="beside-other-kinds"),
        pytest.param(f"# made on Windows\r\n{KEY}\r\n".encode("utf-8-sig"), id="with-a-mark"),
        pytest.param(f"# by PowerShell\r\n{KEY}\r\n".encode("utf-16"), id="utf-16"),
    ],
)
def test_a_file_with_the_right_key_opens(tmp_path, raw):
    (file := tmp_path / "key.txt").write_bytes(raw)
    assert [str(identity) for identity in read_identities([str(file)])] == [KEY]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(f"{KEY}\n\nPublic key: {PUBLIC}\n", "line 3 is neither a comment nor a key", id="stray-line"),
        pytest.param(f"# key\n{KEY[:-1]}\n", "line 2 has a key that is cut short", id="cut-short"),
        pytest.param(PUBLIC, "line 1 has a public key", id="public"),
        pytest.param(f"#\n{QUANTUM}", "line 2 of .* is a post-quantum or a plugin's key", id="only-another-kind"),
        pytest.param("-----BEGIN AGE ENCRYPTED FILE-----\n", "it is encrypted", id="with-a-passphrase"),
        pytest.param("# nothing\n", "has no key", id="empty"),
    ],
)
def test_another_file_is_refused_with_the_cause(tmp_path, text, message):
    (file := tmp_path / "key.txt").write_text(text)
    with pytest.raises(UserError, match=message) as raised:
        read_identities([str(file)])
    assert KEY[16:40] not in str(raised.value)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        pytest.param("age1pq1" + "q" * 1950, "is a post-quantum key", id="post-quantum"),
        pytest.param("age1yubikey1" + "q" * 59, "is a plugin's key", id="plugin"),
        pytest.param("ssh-ed25519 AAAA", "is an SSH key", id="ssh"),
        pytest.param(PUBLIC[:8] + "1" + PUBLIC[9:], "is no age public key", id="mistyped"),
        pytest.param(PLUGIN, "was given a private key", id="a-plugin-s-private-key"),
    ],
)
def test_a_recipient_is_refused_with_the_cause(key, message):
    with pytest.raises(UserError, match=message):
        parse_recipients([key])


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(["archives", "verify", "a.tar.zst", "--identity", KEY], id="for-its-file"),
        pytest.param(["restore", "a.tar.zst", "--identity", f"# created\n{KEY.lower()}\n"], id="its-file-s-text"),
        pytest.param(["archives", "verify", "a.tar.zst", KEY], id="without-the-flag"),
        pytest.param(["archives", "show", KEY], id="for-the-url"),
    ],
)
def test_a_private_key_is_never_printed(words):
    result = CliRunner().invoke(main, words)
    assert result.exit_code
    assert "a private key" in result.output
    assert KEY[16:30] not in result.output.upper()
