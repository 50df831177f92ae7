"""Which rails are joined. Each case is worked out from both ends, which must agree."""

import ipaddress

from fabric_core.wire.handshake import Advert
from fabricd.network.pairing import link_name, pair_rails


def rail(name, address, *, found=True, kind="tcp", port=7470):
    ip = ipaddress.ip_interface(address)
    return Advert(name, kind, str(ip.ip), port, 1, found, ip.network.prefixlen, {"nic": name.split("-")[0]})


def joined(ours, theirs, every=False):
    here = {link_name(one.name, other.name, True) for one, other in pair_rails(ours, theirs, True, every)}
    there = {link_name(one.name, other.name, False) for one, other in pair_rails(theirs, ours, False, every)}
    assert here == there
    return here


def test_configured_rails_are_joined_by_name_alone():
    ours = [rail("r0", "198.18.0.1/24", found=False), rail("r1", "198.18.1.1/24", found=False)]
    theirs = [rail("r1", "198.18.0.2/24", found=False), rail("r2", "198.18.1.2/24", found=False)]
    assert joined(ours, theirs) == {"r1"}


def test_found_rails_are_joined_by_subnet_whatever_their_names():
    ours = [rail("eth0", "198.18.0.1/24"), rail("eth1", "198.18.1.1/24")]
    theirs = [rail("eth0", "198.18.1.2/24"), rail("eth1", "198.18.0.2/24")]
    assert joined(ours, theirs) == {"eth0~eth1", "eth1~eth0"}


def test_a_configured_rail_joins_a_found_one():
    assert joined([rail("fast", "198.18.0.1/24", found=False)], [rail("eth0", "198.18.0.2/24")]) == {
        "fast~eth0"
    }


def test_an_address_that_both_nodes_have_is_never_dialled():
    bridge = rail("docker0", "198.19.0.1/16")
    ours, theirs = [bridge, rail("eth0", "198.18.0.1/24")], [bridge, rail("eth0", "198.18.0.2/24")]
    assert joined(ours, theirs, every=True) == {"eth0"}


def test_every_nic_in_a_subnet_gets_a_partner():
    ours = [rail(f"eth{n}", f"198.18.0.{n + 1}/24") for n in range(3)]
    theirs = [rail(f"eth{n}", f"198.18.0.{n + 11}/24") for n in range(2)]
    assert joined(ours, theirs) == {"eth0", "eth1", "eth2~eth0"}


def test_routed_rails_try_their_namesakes_first_and_then_every_pair():
    ours = [rail("eth0", "198.18.0.1/24"), rail("eth1", "198.18.1.1/24")]
    theirs = [rail("eth0", "198.18.2.1/24"), rail("eth1", "198.18.3.1/24")]
    assert joined(ours, theirs) == {"eth0", "eth1"}
    assert joined(ours, theirs, every=True) == {"eth0", "eth1", "eth0~eth1", "eth1~eth0"}


def test_two_nics_with_both_ip_versions_are_joined_once():
    ours = [rail("eth0", "198.18.0.1/24"), rail("eth0-v6", "fd00::1/64")]
    theirs = [rail("eth0", "198.18.0.2/24"), rail("eth0-v6", "fd00::2/64")]
    assert joined(ours, theirs) == {"eth0"}
    assert joined(ours, theirs[1:]) == {"eth0-v6"}


def test_loopback_joins_only_loopback_on_another_port():
    ours = [rail("lo", "127.0.0.1/8")]
    assert joined(ours, [rail("lo", "127.0.0.1/8", port=7471), rail("eth0", "198.18.0.2/24")]) == {"lo"}
    assert joined(ours, ours) == set()


def test_found_rails_of_different_kinds_stay_apart():
    assert joined([rail("a", "198.18.0.1/24", kind="ud")], [rail("a", "198.18.0.2/24", kind="rc")]) == set()
