"""The key file is read as it was meant, or the error says why not."""

import base64
import os
import random

import pytest

from fabric_core.config import Config
from fabric_core.crypto.strength import is_guessable
from fabricd import keys
from fabricd.errors import StartupError

KEY = b"0123456789abcdef" * 2


def load(path, content=None, mode=0o600):
    if content is not None:
        path.write_bytes(content)
        path.chmod(mode)
    return keys.load_keys(Config(key_file=(str(path),)))[0]


@pytest.mark.parametrize("content", [KEY, KEY + b"\n", b" " + KEY + b"\r\n\r\n"])
def test_white_space_around_a_key_is_no_part_of_it(tmp_path, caplog, content):
    assert load(tmp_path / "key", content) == KEY
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        (b"\n", "holds 0 bytes"),
        (b"secret", "needs 16"),
        (KEY * 999, "over the limit"),
    ],
    ids=["missing", "empty", "short", "long"],
)
def test_a_file_that_holds_no_key_is_refused(tmp_path, content, words):
    with pytest.raises(StartupError, match=words):
        load(tmp_path / "key", content)


def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "key")
    with pytest.raises(StartupError, match="not a regular file"):
        load(tmp_path / "key")


def test_a_key_that_everyone_can_read_draws_a_warning(tmp_path, caplog):
    assert load(tmp_path / "key", KEY, mode=0o644) == KEY
    assert "open to every user" in caplog.text


def test_a_users_daemons_share_a_private_key(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "PRIVATE_KEYS", tmp_path)
    assert keys.load_keys(Config()) == keys.load_keys(Config())
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0, 0]


def test_a_private_key_is_not_taken_from_a_folder_that_others_can_write(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(keys, "PRIVATE_KEYS", tmp_path)
    exposed = keys.load_keys(Config())
    next(tmp_path.iterdir()).chmod(0o777)
    assert keys.load_keys(Config()) != exposed
    assert "not private" in caplog.text


@pytest.mark.parametrize(
    "key",
    [
        b"sixteen typed by",
        b"Tr0ub4dor&3-2024!x",
        b"the key of our cluster, which nobody else would ever think of",
        b"CorrectHorseBatteryStapleCorrectlyStapledHorses",
        b"0123456789abcdef" * 4,
        random.Random(0).randbytes(16).hex().encode(),
    ],
)
def test_a_short_typed_or_repetitive_key_loads_and_counts_as_guessable(tmp_path, key):
    assert is_guessable(load(tmp_path / "key", key))


@pytest.mark.parametrize("form", [bytes.strip, base64.b64encode, lambda key: key.hex().encode()])
def test_32_random_bytes_are_not_guessable_in_any_usual_form(form):
    chance = random.Random(1)
    assert not [key for _ in range(2000) if is_guessable(key := form(chance.randbytes(32)))]
