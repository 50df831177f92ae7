"""The commands, and the mistakes, that need no daemon."""

import json

import pytest
from click.testing import CliRunner

from fabricctl.common import plain
from fabricctl.main import main


@pytest.fixture
def ctl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FABRIC_SOCKET", str(tmp_path / "none.sock"))
    return lambda line="", **env: CliRunner().invoke(main, line, env=env, prog_name="fabricctl")


def test_key_is_private_random_and_never_overwritten(ctl, tmp_path):
    assert (ctl("keygen one").exit_code, ctl("keygen two").exit_code) == (0, 0)
    key = (tmp_path / "one").read_text()
    assert (tmp_path / "one").stat().st_mode & 0o777 == 0o600
    assert key != (tmp_path / "two").read_text()
    again = ctl("keygen one")
    assert (again.exit_code, (tmp_path / "one").read_text()) == (1, key)
    assert "never overwritten" in again.stderr


def test_config_from_windows_is_valid(ctl, tmp_path):
    (tmp_path / "c.toml").write_bytes(b'\xef\xbb\xbfnode = "a"\r\n\r\n[peers]\r\nb = ["127.0.0.1"]\r\n')
    result = ctl("config check c.toml --json")
    assert (result.exit_code, json.loads(result.stdout)["peers"]) == (0, ["b"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"eager_limt = 1", '"eager_limit"'), ("node = 'a'".encode("utf-16"), "UTF-8"), (None, "No such file")],
)
def test_bad_config_is_one_line_with_the_cause(ctl, tmp_path, content, cause):
    if content:
        (tmp_path / "c.toml").write_bytes(content)
    result = ctl("config check c.toml")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert cause in result.stderr
    assert cause in json.loads(ctl("config check c.toml --json").stdout)["error"]


@pytest.mark.parametrize("line", ["status", "jobs", "ping b", "bench b", "run -n 1 --socket none.sock true"])
def test_no_daemon_is_status_3(ctl, line):
    result = ctl(line)
    assert (result.exit_code, result.stderr.count("\n")) == (3, 1)
    assert "none.sock" in result.stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("stauts", "Did you mean 'status'"),
        ("ping a/b", "bad node name"),
        ("run true", "with -n"),
        ("run -n 0 true", "0 is not in the range"),
        ("run -n 99999999 true", "over the limit"),
        ("run -n 3 --nodes 2 --ppn 1 true", "slots for 2"),
        ("run -n 1 --timeout 0 true", "0.0 is not in the range"),
        ("run -n 1 --timeout nan true", "a number of seconds"),
        ("run -n 1 --bind-to socket true", "'core', 'none'"),
        ("run -n 1 true : -n 2", "program 2 needs"),
        ("run -n 1 true : -n 0 true", "program 2 needs"),
        ("run -n 1 true : -n two true", "number of ranks"),
        ("run --nodes 2 true : -n 1 true", "program 1 needs"),
        ("run -n 1 true : -n 1 -x A=1 true", "-x is for the whole job"),
        ("run --nodes 2 --hosts a true", "cannot be used together"),
        ("run --hostfile none true", "none: cannot read it"),
        ("run --hosts , true", "names no host"),
        ("run -n 1 --nodes 1 -x NOT_SET_HERE true", "NOT_SET_HERE"),
        ("run -n 1 --config typo.toml true", 'typo.toml: unknown key "spin"'),
    ],
)
def test_misuse_is_status_2_with_the_cause(ctl, tmp_path, line, cause):
    (tmp_path / "typo.toml").write_text("spin = 1")
    result = ctl(line)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_shell_completes_commands(ctl):
    assert "_FABRICCTL_COMPLETE=bash_complete" in ctl("completion bash").stdout
    offered = ctl(_FABRICCTL_COMPLETE="bash_complete", COMP_WORDS="fabricctl st", COMP_CWORD="1")
    assert offered.stdout == "plain,status\n"


def test_text_cannot_command_the_terminal():
    assert plain("a\x1b[2J\nµ\u202e") == r"a\x1b[2J\nµ\u202e"
