"""What two ends agree on, and that nobody between them can sway it."""

import itertools
import os

import msgspec
import pytest

from fabric_core.config import parse_config
from fabric_core.crypto.keyring import Keyring, fingerprint
from fabric_core.wire.handshake import MAGIC, PREFIX, Dialler, Greeting, Listener, Refused, Standing

OLD, NEW, OTHER = b"the old key", b"the new key", b"some other key"
POLICIES = ("off", "preferred", "required")


def untouched(step, message):
    return message


def shake(policies=("preferred", "preferred"), keys=([OLD], [OLD]), carry=untouched):
    """Both ends' agreements."""

    def greeting(node, to, policy):
        return Greeting(Standing(node, 1, 0, 0), to, "r0", 0, os.urandom(16), encryption=policy)

    here, there = (Keyring(each, os.urandom) for each in keys)
    dialler = Dialler(here, greeting("a", "b", policies[0]))
    listener = Listener(there, carry(0, dialler.hello), lambda _: greeting("b", "a", policies[1]))
    agreement, proof = dialler.finish(carry(1, listener.welcome))
    return agreement, listener.finish(carry(2, proof))


@pytest.mark.parametrize("policies", list(itertools.product(POLICIES, repeat=2)), ids="-".join)
def test_link_is_encrypted_unless_an_end_says_off_and_refused_if_the_other_requires_it(policies):
    if set(policies) == {"required", "off"}:
        strict, plain = "ab" if policies[0] == "required" else "ba"
        with pytest.raises(Refused, match=f'"{strict}" requires encryption, and node "{plain}" has .*"off"'):
            shake(policies)
    else:
        assert [bool(each.session) for each in shake(policies)] == ["off" not in policies] * 2


@pytest.mark.parametrize("policy", ["off", "required"])
@pytest.mark.parametrize(
    ("dialler", "listener", "used"),
    [
        ([OLD, NEW], [OLD], OLD),
        ([OLD, NEW], [NEW, OLD], OLD),
        ([NEW, OLD], [OLD, NEW], NEW),
        ([NEW, OLD], [OLD], OLD),
        ([NEW], [OLD, NEW], NEW),
    ],
)
def test_first_of_the_diallers_keys_that_both_have_is_used(policy, dialler, listener, used):
    assert [each.key for each in shake((policy, policy), (dialler, listener))] == [fingerprint(used)] * 2
    with pytest.raises(Refused, match="keys differ"):
        shake((policy, policy), (dialler, [OTHER]))


@pytest.mark.parametrize(("newest", "strip"), list(itertools.product((1, 2), (False, True))))
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"encryption": "off"},
        {"version": 1},
        {"encryption": "off", "version": 1, "keys": []},
        {"keys": []},
    ],
    ids=str,
)
@pytest.mark.parametrize("steps", [{0}, {0, 1, 2}], ids=str)
def test_nobody_on_the_path_can_turn_a_handshake_down(newest, strip, fields, steps):
    def carry(step, message):
        if step not in steps:
            return message
        body = msgspec.msgpack.decode(message[PREFIX.size :])
        if strip:
            body.pop("noise", None)
        if step == 0:
            body["greeting"] = msgspec.msgpack.encode(msgspec.msgpack.decode(body["greeting"]) | fields)
        data = msgspec.msgpack.encode(body)
        return PREFIX.pack(MAGIC, 1, newest, len(data)) + data

    if (newest, strip, fields) == (2, False, {}):
        assert all(each.session and each.version == 2 for each in shake(carry=carry))
    else:
        with pytest.raises(Refused, match=r"altered|keys differ"):
            shake(carry=carry)


def test_plain_link_cannot_be_turned_down_to_version_1_either():
    with pytest.raises(Refused, match="altered"):
        shake(("off", "off"), carry=lambda _, message: message[:6] + b"\1" + message[7:])


@pytest.mark.parametrize("replayed", range(3))
def test_recorded_message_is_worthless(replayed):
    recorded = []
    first, _ = shake(carry=lambda _, message: recorded.append(message) or message)
    assert first.secret != shake()[0].secret
    with pytest.raises(Refused):
        shake(carry=lambda step, message: recorded[step] if step == replayed else message)


@pytest.mark.parametrize(
    ("top", "rail", "address", "policy"),
    [
        ("", 'kind = "tcp"', "198.18.0.1", "preferred"),
        ("", 'kind = "udp"', "fd00::1", "preferred"),
        ("", 'kind = "tcp"', "127.0.0.2", "off"),
        ("", 'kind = "udp"', "::1", "off"),
        ("", 'kind = "ud"', "198.18.0.1", "off"),
        ("", 'kind = "rc"', "198.18.0.1", "off"),
        ('encryption = "required"', 'kind = "rc"', "198.18.0.1", "required"),
        ('encryption = "preferred"', "", "127.0.0.1", "preferred"),
        ('encryption = "required"', 'encryption = "off"', "198.18.0.1", "off"),
    ],
)
def test_rail_has_its_own_policy_or_the_nodes_or_its_kinds(top, rail, address, policy):
    config = parse_config(f'key_file = ["k", "l"]\n{top}\n[[rail]]\nname = "r"\ninterface = "x"\n{rail}')
    assert (config.policy(config.rails[0], address), config.key_file) == (policy, ("k", "l"))


@pytest.mark.parametrize(
    "text", ["encryption = true", 'encryption = "on"', "key_file = []", "key_file = [1]"]
)
def test_mistake_in_the_config_is_named(text):
    with pytest.raises(ValueError, match=f"{text.split()[0]} = .*expected"):
        parse_config(text)
