"""`fabricctl support-bundle`: all that a bug report needs, and no secret."""

import json
import tarfile
import tomllib

import pytest

from fabric_core.config import ConfigError, parse_config
from fabricctl.support.secrecy import Redactor
from harness.ctl import fabricctl
from harness.daemons import KEY

PASSWORD = "correct horse battery staple"
GENERATED = "5f" * 32  # as keygen writes one


def contents(path):
    with tarfile.open(path) as bundle:
        return {
            member.name.partition("/")[2]: bundle.extractfile(member).read().decode() for member in bundle
        }


@pytest.mark.slow
def test_bundle_describes_a_node_and_holds_no_key_wherever_one_was_pasted(cluster, folder):
    a, _ = cluster.start("a", "b")
    a.configure(f'# the key is {KEY}\npassword = "{PASSWORD}"\n{a.config_text}')
    a.config.write_text(f"{GENERATED} = 1\n{a.config.read_text()}")
    assert fabricctl("restart", "--socket", a.socket).returncode == 1
    assert GENERATED[:20] in a.log()

    done = fabricctl("support-bundle", folder / "out", "--socket", a.socket, env={"TOKEN": PASSWORD})
    assert (done.returncode, done.stderr) == (0, "")
    assert (folder / "out").stat().st_mode & 0o777 == 0o600
    files = contents(folder / "out")
    for secret in (KEY, PASSWORD, GENERATED[:20], *a.status()["keys"]):
        assert [name for name, text in files.items() if secret in text] == []
    status = json.loads(files["status.json"])
    assert status["keys"] == status["peers"][0]["keys"] == ["key-1"] and status["problems"] == []
    assert tomllib.loads(files["config.toml"])["key_file"] == str(cluster.key_file)
    assert json.loads(files["config-in-force.json"])["rails"][0]["name"] == "r0"
    assert json.loads(files["versions.json"])["packages"]["uvloop"] and "lo" in json.loads(files["nics.json"])
    assert "findings" in files["doctor.json"] and "/proc/net/route: Iface" in files["routes.txt"]
    assert "peer b is up" in files["log.txt"] and "refused to restart" in files["log.txt"]


@pytest.mark.slow
def test_bundle_needs_no_daemon_and_replaces_no_file(folder):
    (config := folder / "config").write_text(f"key_file = {PASSWORD}\n")
    options = "--socket", folder / "none", "--config", config
    done = fabricctl("support-bundle", folder / "out", *options)
    files = contents(folder / "out")
    assert done.returncode == 0 and "no daemon answers" in done.stderr + files["missing.txt"]
    assert files["config.toml"] == "# Left out, since it is not valid TOML at line 1, column 12.\n"
    assert fabricctl("support-bundle", config, *options).returncode == 1 and PASSWORD in config.read_text()


@pytest.mark.parametrize(
    "config",
    [
        f'key_file = "{PASSWORD}"',
        f'key_file = ["/etc/fabricd/key", "{PASSWORD}"]',
        f'key = "{PASSWORD}"',
        f'[[rail]]\nname = "r"\nsecret = "{PASSWORD}"',
        f'[rail]\nsecret = "{PASSWORD}"',
        f'[peers]\na = ["198.18.0.1"]\nkey = "{PASSWORD}"',
        f'[peers]\nkey_file = ["{PASSWORD}"]',
        f'[peers]\n"{PASSWORD}" = []',
        f'[peers.vault]\ntoken = "{PASSWORD}"',
        f'peers = "{PASSWORD}"',
        f'rail = "{PASSWORD}"',
        f'[vault]\ntoken = "{PASSWORD}"',
        f'node = "a"  # {PASSWORD}',
        f'node = "{GENERATED}"',
        f'"{PASSWORD}" = 1',
        PASSWORD,
    ],
)
def test_a_secret_in_the_config_is_removed(config):
    redactor = Redactor()
    text = redactor.clean(redactor.config(config))
    assert "horse" not in text and GENERATED[:20] not in text


def test_the_peers_addresses_are_kept():
    config = '[peers]\na = ["198.18.0.1:7000", "fd00::1"]\n"b.example" = "gateway"\nc = []\n'
    assert tomllib.loads(Redactor().config(config)) == tomllib.loads(config)


@pytest.mark.parametrize("line", ["key_file = {}", "{}", '"{}" = 1', 'key_file = ["{}", 1]', 'node = "{}"'])
def test_the_daemons_complaint_about_a_config_is_cut_before_its_quotation(line):
    with pytest.raises(ConfigError) as refusal:
        parse_config(line.format(PASSWORD))
    assert "horse" not in Redactor().clean_log(f"fabricd: /etc/fabricd/fabricd.toml: {refusal.value}")
