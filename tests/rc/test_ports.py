"""The choices for InfiniBand and for real RoCE tables, which the guest's devices cannot show."""

import contextlib
import ctypes
import errno
from ipaddress import IPv6Address
from unittest.mock import Mock

import pytest

from fabric_core.config import RailConfig
from fabricd.rails.base import RailDown
from fabricd.rails.verbs import neighbours, ports
from fabricd.rails.verbs.ports import Address, Gid, Hop, Port, Survey

ROCE = Port("mlx5_0", 1, "active", False)
INFINIBAND = Port("mlx5_1", 1, "active", True)
# As a ConnectX lists them: each address once for RoCE v1, then once for v2.
ADDRESSES = [
    ("fe80::1", "eth0"),
    ("fd00::1", "eth0"),
    ("::ffff:198.18.0.1", "eth0"),
    ("::ffff:198.18.7.1", "eth0.7"),
]
TABLE = [
    Gid(2 * row + kind - 1, IPv6Address(address), kind, interface)
    for row, (address, interface) in enumerate(ADDRESSES)
    for kind in (1, 2)
]


def on_roce(gids=TABLE, **keys):
    return ports.settle(RailConfig(name="r", **keys), ROCE, Survey(0, 1024, True, gids, [0xFFFF]))


def on_infiniband(lid=7, pkeys=(0xFFFF,), needs_grh=False, **keys):
    survey = Survey(lid, 4096, needs_grh, [Gid(0, IPv6Address("fe80::7"), 0, "")], list(pkeys))
    return ports.settle(RailConfig(name="r", **keys), INFINIBAND, survey)


def remote(gid, lid=0, pkey=0xFFFF):
    return Address(IPv6Address(gid).packed, lid, 4096, pkey)


@pytest.mark.parametrize(
    ("keys", "index"),
    [
        ({}, 5),
        ({"gids": TABLE[:4]}, 3),
        ({"gids": TABLE[:2]}, 1),
        ({"gid_index": 4}, 4),
        ({"interface": "eth0.7"}, 7),
        ({"subnet": "198.18.7.0/24"}, 7),
        ({"address": "fd00::1"}, 3),
    ],
)
def test_the_gid_is_chosen_by_value_and_is_roce_v2(keys, index):
    assert on_roce(**keys).gid.table_index == index


def test_a_full_membership_is_preferred_unless_the_config_names_another():
    pkeys = [0x7FFF, 0x0000, 0x8000, 0x8005]
    assert on_infiniband(pkeys=pkeys).pkey_index == 3
    assert on_infiniband(pkeys=pkeys, pkey_index=0).pkey == 0x7FFF


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: on_roce(gid_index=40), "no GID at index 40"),
        (lambda: on_roce(gids=TABLE[::2]), "no RoCE v2 GID"),
        (lambda: on_roce(gids=[]), "empty GID table. Give its interface an IP address"),
        (lambda: on_roce(gids=[Gid(1, IPv6Address("::"), 2, "")]), "empty GID table"),
        (lambda: on_roce(interface="eth9"), "GID for eth9"),
        (lambda: on_roce(mtu=4096), "over the 1024 of port 1 of mlx5_0"),
        (lambda: on_infiniband(lid=0), "subnet manager"),
        (lambda: on_infiniband(pkeys=[0xFFFF, 0], pkey_index=1), "no P_Key at index 1"),
        (lambda: ports.candidates(RailConfig(name="r"), []), "no RDMA device"),
        (lambda: ports.candidates(RailConfig(name="r", device="mlx5_9"), [ROCE]), "'mlx5_9', only mlx5_0"),
        (lambda: ports.candidates(RailConfig(name="r", ib_port=2), [ROCE]), "has no port 2"),
        (
            lambda: ports.candidates(RailConfig(name="r"), [INFINIBAND._replace(state="init")]),
            "subnet manager",
        ),
    ],
)
def test_a_port_that_does_not_fit_says_why(attempt, words):
    with pytest.raises(RailDown, match=words):
        attempt()


def test_infiniband_has_a_global_header_only_across_subnets_or_where_the_port_requires_one():
    near, far = remote("fe80::9", lid=9), remote("fec0::9", lid=9)
    assert on_infiniband().hop_to(near) == Hop(b"", 9) == on_infiniband().hop_back(None, 9)
    assert on_infiniband().hop_to(far) == Hop(far.gid, 9)
    assert on_infiniband(needs_grh=True).hop_to(near) == Hop(near.gid, 9)
    assert on_infiniband().hop_back(bytes(8) + far.gid + bytes(16), 9) == Hop(far.gid, 9)


@pytest.mark.parametrize(
    ("source", "other", "words"),
    [
        (on_roce(), remote("fe80::9", lid=9), "InfiniBand and the other is RoCE"),
        (on_roce(), remote("fd00::9"), "different IP versions"),
        (on_infiniband(), remote("fe80::9", 9, pkey=0x8005), "P_Key 0xffff cannot reach P_Key 0x8005"),
        (on_infiniband(pkeys=[0x7FFF]), remote("fe80::9", 9, pkey=0x7FFF), "P_Key"),
    ],
)
def test_ports_that_cannot_talk_are_told_apart_before_any_packet(source, other, words):
    with pytest.raises(OSError, match=words):
        source.hop_to(other)


def test_ports_are_listed_from_sysfs_without_iwarp(tmp_path, monkeypatch):
    for device, kind, state, layer in [
        ("mlx5_1", "1: CA", "4: ACTIVE", "InfiniBand"),
        ("siw0", "4: RNIC", "4: ACTIVE", "Ethernet"),
    ]:
        port = tmp_path / device / "ports" / "1"
        (port / "pkeys").mkdir(parents=True)
        (tmp_path / device / "node_type").write_text(kind + "\n")
        (port / "state").write_text(state + "\n")
        (port / "link_layer").write_text(layer + "\n")
        for index in range(12):
            (port / "pkeys" / str(index)).write_text(f"{0x8000 + index:#06x}\n")
    monkeypatch.setattr(ports, "SYSFS", tmp_path)
    assert ports.list_ports() == [INFINIBAND]
    assert INFINIBAND.read_pkeys() == list(range(0x8000, 0x800C))


async def test_a_card_with_no_address_handles_can_still_connect_a_pair(monkeypatch):
    def refuse(*_):
        ctypes.set_errno(number)

    monkeypatch.setattr(neighbours, "_open", Mock())
    monkeypatch.setattr(neighbours, "_library", lambda: Mock(ibv_alloc_pd=lambda _: 1, ibv_create_ah=refuse))
    with contextlib.closing(neighbours.Neighbours(on_roce())) as finder:
        number = errno.EOPNOTSUPP
        await finder.find(Hop(bytes(16), 0))
        number = errno.ETIMEDOUT
        with pytest.raises(OSError, match="cannot resolve"):
            await finder.find(Hop(bytes(16), 0))
