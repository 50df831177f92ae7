"""What two ends agree on, and that nobody between them can sway it."""

import itertools
import os

import msgspec
import pytest

from fabric_core.config import parse_config
from fabric_core.crypto.cipher import Session
from fabric_core.crypto.constants import TAG
from fabric_core.crypto.keyring import Keyring, fingerprint
from fabric_core.native.memory import allocate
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
        with pytest.raises(
            Refused, match=r"altered|keys differ" if newest == 2 else "no common protocol version"
        ):
            shake(carry=carry)


@pytest.mark.parametrize("policy", ["off", "required"])
@pytest.mark.parametrize("step", range(2))
def test_peer_of_an_older_version_is_refused_with_both_versions(policy, step):
    def carry(at, message):
        body = message[PREFIX.size :]
        return PREFIX.pack(MAGIC, 1, 1, len(body)) + body if at == step else message

    with pytest.raises(Refused, match="one node speaks 1 to 1, the other 2 to 2"):
        shake((policy, policy), carry=carry)


def test_ends_get_mirrored_keys_to_lend_which_their_own_records_never_use():
    here, there = shake()
    assert here.lent_keys == there.lent_keys[::-1]
    assert len({*here.lent_keys, *shake()[0].lent_keys, here.secret}) == 5
    lent = Session(*here.lent_keys, Keyring([], os.urandom))
    for counter in range(2):  # the first is that of the dialler's proof
        tag = allocate(TAG)
        lent.seal(tag, 0, allocate(0), 0, 0, None)
        assert not there.session.open(counter, allocate(0), 0, tag, 0, TAG, None)
    assert [each.lent_keys for each in shake(("off", "off"))] == [None, None]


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
        ("", 'kind = "ud"', "198.18.0.1", "preferred"),
        ("", 'kind = "ud"', "lid 7", "preferred"),
        ("", 'kind = "rc"', "198.18.0.1", "preferred"),
        ('encryption = "required"', 'kind = "rc"', "198.18.0.1", "required"),
        ('encryption = "preferred"', "", "127.0.0.1", "preferred"),
        ('encryption = "required"', 'encryption = "off"', "198.18.0.1", "off"),
    ],
)
def test_rail_has_its_own_policy_or_the_nodes_or_the_default(top, rail, address, policy):
    config = parse_config(f'key_file = ["k", "l"]\n{top}\n[[rail]]\nname = "r"\ninterface = "x"\n{rail}')
    assert (config.policy(config.rails[0], address), config.key_file) == (policy, ("k", "l"))


@pytest.mark.parametrize(
    "text", ["encryption = true", 'encryption = "on"', "key_file = []", "key_file = [1]"]
)
def test_mistake_in_the_config_is_named(text):
    with pytest.raises(ValueError, match=f"{text.split()[0]} = .*expected"):
        parse_config(text)
