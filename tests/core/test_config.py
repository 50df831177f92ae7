"""A config is read as people type it, and each mistake is named."""

import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_core.config import ConfigError, HostPort, RailConfig, parse_config
from fabric_core.config.parse import RAIL_KEYS, TOP_KEYS

SAMPLE = """
node = "a"
key_file = "/etc/fabricd/key"
port = 7000
eager_limit = "8KiB"

[[rail]]
name = "r0"
kind = "udp"
address = "198.18.0.1"

[[rail]]
name = "ib"
kind = "rc"
device = "mlx5_0"

[peers]
b = ["198.18.0.2", "b.example:7471", "[fd00::2]:7472", "fd00::3"]
"""
RAIL = 'key_file = "k"\n[[rail]]\nname = "r0"\n'
# Files that users have stored go on loading, so never take a key out of this one.
STORED = """
node = "a"
socket = "/run/fabricd/fabricd.sock"
key_file = "/etc/fabricd/key"
port = 7470
eager_limit = "64KiB"
arena_size = "64MiB"
memory_per_user = "32GiB"
spin_us = 50
peer_timeout = 10.0
metrics = "0.0.0.0:9470"
peers = {b = ["198.18.0.2", "b.example"]}
rail = [
    {name = "r0", kind = "tcp", subnet = "198.18.0.0/24", links = 2},
    {name = "r1", kind = "udp", address = "198.18.1.1", port = 7471, priority = 2},
    {name = "r2", interface = "eno1"},
    {name = "ud", kind = "ud", device = "mlx5_0", ib_port = 1, gid_index = 3, mtu = 4096, pkey_index = 0},
    {name = "rc", kind = "rc", device = "mlx5_0", service_level = 1, traffic_class = 106},
    {name = "rc2", kind = "rc", max_pairs = 64, idle_timeout = 30.0, max_registered = "1GiB"},
]
"""
MANUAL = Path(__file__).parents[2] / "docs/reference/config.md"


def test_rails_and_peers_take_their_defaults_from_the_file_and_their_kind():
    config = parse_config(SAMPLE)
    assert config.rails == (
        RailConfig(name="r0", kind="udp", address="198.18.0.1", port=7000, priority=1),
        RailConfig(name="ib", kind="rc", device="mlx5_0", port=7000, priority=0),
    )
    assert config.peers["b"] == (
        ("198.18.0.2", 7000),
        ("b.example", 7471),
        ("fd00::2", 7472),
        ("fd00::3", 7000),
    )


def test_a_stored_file_with_the_earliest_keys_loads():
    config = parse_config(STORED)
    assert config.key_file == ("/etc/fabricd/key",)
    assert [rail.name for rail in config.rails] == ["r0", "r1", "r2", "ud", "rc", "rc2"]


def test_an_empty_file_is_a_config():
    config = parse_config("")
    assert (config.eager_limit, config.arena_size, config.peer_timeout) == (64 << 10, 64 << 20, 10.0)


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "  \n\n"),
        SAMPLE.replace('"8KiB"', '"8 kib"').replace('"udp"', '"UDP"'),
        SAMPLE.replace('"198.18.0.1"', '" 198.18.0.1 "'),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(typed):
    assert parse_config(typed) == parse_config(SAMPLE)


@pytest.mark.parametrize(
    ("typed", "size"),
    [("0", 0), ('"0"', 0), ("56", 56), ('"1.5K"', 1536), ('"2kB"', 2000), ('"1 MiB"', 1 << 20)],
)
def test_sizes_take_units(typed, size):
    assert parse_config(f"eager_limit = {typed}").eager_limit == size


def test_a_peer_may_be_one_address_or_only_a_name():
    peers = parse_config('[peers]\nb = "127.0.0.2"\nc = []').peers
    assert peers == {"b": (HostPort("127.0.0.2", 7470),), "c": (HostPort("c", 7470),)}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("eager_limt = 1", 'unknown key "eager_limt". Did you mean "eager_limit"?'),
        ("Node = 'a'", 'Did you mean "node"?'),
        ("[[rails]]", 'Did you mean "rail"?'),
        ("[rail]", "double brackets"),
        ("links = 4", "belongs under a [[rail]]"),
        ("eager_limit = 64KiB", "go in straight quotes"),
        ('eager_limit = "64 furlongs"', 'eager_limit = "64 furlongs": unknown unit'),
        ("eager_limit = -1", "from 0 to 16MiB"),
        ("arena_size = 4096", "from 1MiB to 64GiB"),
        ('memory_per_user = "2MiB"', "less than arena_size"),
        ('port = "7470"', "without quotes"),
        ("port = true", "port = true"),
        ("peer_timeout = nan", "number of seconds"),
        ('node = "a/b"', 'node = "a/b": a name is'),
        ('node = "a\\u001b[2J"', r'"a\x1b[2J"'),
        (RAIL, 'rail "r0": it needs an "address"'),
        (RAIL + 'adress = "198.18.0.1"', 'Did you mean "address"?'),
        (RAIL + "spin_us = 0", "belongs at the top"),
        (RAIL + 'kind = "ib"', "one of tcp, udp, ud, rc"),
        (RAIL + 'address = "198.18.0.0/24"', 'under "subnet"'),
        (RAIL + 'address = "0.0.0.0"', "give no [[rail]]"),
        (RAIL + 'address = "fe80::1"', "link-local"),
        (RAIL + 'subnet = "198.18.0.0"', "prefix length"),
        (RAIL + 'address = "198.18.0.1"\ninterface = "eth0"', "only one of"),
        (RAIL + 'device = "mlx5_0"', "for kinds ud and rc"),
        (RAIL + 'kind = "ud"\nmtu = 1500', "256, 512"),
        (RAIL + 'kind = "udp"\ninterface = "e"\nlinks = 2', "TCP streams"),
        (RAIL + 'interface = "e"\nlinks = 0', "from 1 to 64"),
        (RAIL + 'interface = "e"\n[[rail]]\nname = "r0"\ninterface = "f"', "two rails have the name"),
        (RAIL + 'interface = "e"\n[[rail]]\nname = "r1"\ninterface = "e"', "the same address and port"),
        ('[[rail]]\ninterface = "lo"', 'rail number 1: it needs a "name"'),
        ('[[rail]]\nname = "r0"\naddress = "198.18.0.1"', 'needs a "key_file"'),
        ("[[rail]]\n" * 33, "limit of 32"),
        ('[peers]\nb = ["198.18.0.256"]', '[peers] b = "198.18.0.256": expected'),
        ('[peers]\nb = ["b:70000"]', "from 1 to 65535"),
        ('[peers]\nb.example = ["b"]', "goes in quotes"),
        ("[peers]\npeer_timeout = 3", "belongs at the top"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (5 << 20), "limit of 4 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_in_one_line(text, words):
    with pytest.raises(ConfigError, match=re.escape(words)) as caught:
        parse_config(text)
    assert str(caught.value).isprintable()


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.sampled_from(["", RAIL, "[peers]\n"]),
    st.sampled_from([*TOP_KEYS, *RAIL_KEYS, "rail", "peers"]),
    st.text("0123456789abKiB.:/-[]% ", max_size=12).map('"{}"'.format)
    | st.sampled_from(["[]", "[1]", "[[]]", "{a = 1}", "inf", "1e9", "1979-05-27", "9" * 5000]),
)
def test_no_value_raises_anything_but_a_config_error(table, key, value):
    with contextlib.suppress(ConfigError):
        parse_config(f"{table}{key} = {value}")


def test_the_manual_has_every_key_and_its_examples_are_valid():
    manual = MANUAL.read_text()
    assert [key for key in (*TOP_KEYS, *RAIL_KEYS) if f"`{key}`" not in manual] == []
    for example in re.findall(r"```toml\n(.*?)```", manual, re.DOTALL):
        parse_config(example)
