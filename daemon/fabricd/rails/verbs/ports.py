"""Chooses a rail's port, GID, partition and MTU, and says how to reach another port from it."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import Annotated, Final, NamedTuple

import msgspec

from fabric_core.config import RailConfig
from fabricd.rails.base import RailDown

SYSFS: Final = Path("/sys/class/infiniband")
NO_DEVICE: Final = "this machine has no RDMA device"
SEE_GIDS: Final = "Set gid_index to an entry that `ibv_devinfo -v` lists"
NO_MANAGER: Final = "Start a subnet manager, such as opensm"
MTUS: Final = (256, 512, 1024, 2048, 4096)  # verbs number them from 1
FULL_MEMBER: Final = 0x8000  # of a P_Key; the other bits name the partition
ROCE_V2: Final = 2  # in enum ibv_gid_type
GRH: Final = 40  # bytes before each datagram that a UD queue pair receives
HOP_LIMIT: Final = 64


class Port(NamedTuple):
    """A port as sysfs lists it. Reading that needs neither pyverbs nor an open device."""

    device: str
    number: int
    state: str
    infiniband: bool  # else RoCE

    def __str__(self) -> str:
        return f"port {self.number} of {self.device}"

    def read_pkeys(self) -> list[int]:
        table = SYSFS / self.device / "ports" / str(self.number) / "pkeys"
        return [
            int(path.read_text(), 16) for path in sorted(table.iterdir(), key=lambda path: int(path.name))
        ]


class Gid(NamedTuple):
    table_index: int
    value: IPv6Address
    kind: int
    interface: str

    @property
    def ip(self) -> IPv4Address | IPv6Address:
        return self.value.ipv4_mapped or self.value


class Survey(NamedTuple):
    """What an open device says of a port."""

    lid: int
    mtu: int
    needs_grh: bool
    gids: list[Gid]
    pkeys: list[int]


class Address(msgspec.Struct, frozen=True):
    """What other nodes need to know of a port. Only InfiniBand has LIDs."""

    gid: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
    lid: Annotated[int, msgspec.Meta(ge=0, le=0xFFFF)]
    mtu: Annotated[int, msgspec.Meta(ge=256, le=4096)]
    pkey: int
    reads: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0  # READs that it serves at once on one pair

    def __str__(self) -> str:
        gid = IPv6Address(self.gid)
        return f"LID {self.lid}" if self.lid else str(gid.ipv4_mapped or gid)

    def detail(self) -> dict[str, int | str]:
        """The address as the `detail` of an advert."""
        fields: dict[str, int | str] = msgspec.to_builtins(self)
        return fields


class Hop(NamedTuple):
    """The destination of an address handle. With no GID, packets have no global header."""

    gid: bytes
    lid: int

    def __str__(self) -> str:
        return str(Address(self.gid or bytes(16), self.lid, 256, 0))


@dataclass(frozen=True)
class SourcePort:
    """Where a rail sends from, and how."""

    port: Port
    gid: Gid
    lid: int
    mtu: int
    pkey_index: int
    pkey: int
    needs_grh: bool
    service_level: int
    traffic_class: int

    def hop_to(self, other: Address) -> Hop:
        """The hop to another port. Raises `OSError` if no packet could get there."""
        if bool(other.lid) != self.port.infiniband:
            raise OSError("one port is InfiniBand and the other is RoCE")
        if (other.pkey ^ self.pkey) & ~FULL_MEMBER or not (other.pkey | self.pkey) & FULL_MEMBER:
            raise OSError(f"P_Key {self.pkey:#06x} cannot reach P_Key {other.pkey:#06x}. Set pkey_index")
        if not other.lid and self.gid.ip.version != (4 if IPv6Address(other.gid).ipv4_mapped else 6):
            raise OSError(f"the GIDs {self.gid.ip} and {other} are of different IP versions. Set gid_index")
        same_subnet = other.lid and other.gid[:8] == self.gid.value.packed[:8]
        return Hop(b"" if same_subnet and not self.needs_grh else other.gid, other.lid)

    def hop_back(self, header: bytes | None, lid: int) -> Hop:
        """The way to the sender of a datagram, from its global header, if it had one."""
        if self.port.infiniband:
            return Hop(header[8:24] if header else b"", lid)
        header = header or bytes(GRH)
        # Over IPv4, the last 20 bytes hold the IP header instead.
        return Hop(bytes(10) + b"\xff\xff" + header[32:36] if self.gid.ip.version == 4 else header[8:24], 0)


def list_ports() -> list[Port]:
    """Every InfiniBand and RoCE port. iWARP and EFA devices are left out: they lack UD or RC."""
    ports = []
    for folder in sorted(SYSFS.glob("*/ports/*")):
        device = folder.parents[1]
        try:
            if (device / "node_type").read_text().split()[-1] == "CA":
                state = (folder / "state").read_text().split()[-1].lower()
                infiniband = (folder / "link_layer").read_text().strip() == "InfiniBand"
                ports.append(Port(device.name, int(folder.name), state, infiniband))
        except (OSError, IndexError):
            continue  # it is being removed
    return ports


def candidates(config: RailConfig, ports: list[Port]) -> list[Port]:
    """The active ports that the config allows. Raises `RailDown` if there is none."""
    named = [port for port in ports if config.device in (None, port.device)]
    if not named:
        known = ", ".join(dict.fromkeys(port.device for port in ports))
        raise RailDown(f"there is no RDMA device {config.device!r}, only {known}" if ports else NO_DEVICE)
    numbered = [port for port in named if config.ib_port in (None, port.number)]
    if not numbered:
        raise RailDown(f"{named[0].device} has no port {config.ib_port}")
    if active := [port for port in numbered if port.state == "active"]:
        return active
    port = numbered[0]
    fix = "Check its cable, and that its interface is up" if port.state == "down" else NO_MANAGER
    raise RailDown(f"{port} is {port.state}. {fix}")


def settle(config: RailConfig, port: Port, survey: Survey) -> SourcePort:
    """Choose the port's GID, partition and MTU. Raises `RailDown` if none fits the config."""
    if port.infiniband and not survey.lid:
        raise RailDown(f"{port} has no LID. {NO_MANAGER}")
    if (config.mtu or 0) > survey.mtu:
        raise RailDown(f"mtu = {config.mtu} is over the {survey.mtu} of {port}")
    pkey_index = _choose_pkey(config, port, survey.pkeys)
    return SourcePort(
        port,
        _choose_gid(config, port, survey.gids),
        survey.lid if port.infiniband else 0,
        max(mtu for mtu in MTUS if mtu <= (config.mtu or survey.mtu)),
        pkey_index,
        survey.pkeys[pkey_index],
        survey.needs_grh,
        config.service_level or 0,
        config.traffic_class or 0,
    )


def _choose_gid(config: RailConfig, port: Port, table: list[Gid]) -> Gid:
    # An unused entry reads as zeros, or on InfiniBand as the subnet's prefix and zeros.
    gids = [gid for gid in table if any(gid.value.packed[8 if port.infiniband else 0 :])]
    if not gids:
        fix = NO_MANAGER if port.infiniband else "Give its interface an IP address, in the daemon's namespace"
        raise RailDown(f"{port} has an empty GID table. {fix}")
    if config.gid_index is not None:
        wanted, fitting = (
            f"GID at index {config.gid_index}",
            [g for g in gids if g.table_index == config.gid_index],
        )
    elif port.infiniband:
        wanted, fitting = "GID", gids
    else:
        wanted, fitting = "RoCE v2 GID", [gid for gid in gids if gid.kind == ROCE_V2]
    if config.address:
        fitting = [gid for gid in fitting if gid.ip == ip_address(config.address)]
    if config.subnet:
        fitting = [gid for gid in fitting if gid.ip in ip_network(config.subnet, strict=False)]
    if config.interface:
        fitting = [gid for gid in fitting if gid.interface == config.interface]
    if not fitting:
        where = config.address or config.subnet or config.interface
        raise RailDown(f"{port} has no {wanted}" + (f" for {where}" if where else "") + ". " + SEE_GIDS)
    if port.infiniband:
        return min(fitting)
    # Choose by the GID's value, because the same index means different things on different nodes.
    return min(fitting, key=lambda gid: (gid.ip.is_link_local, gid.ip.version, gid.table_index))


def _choose_pkey(config: RailConfig, port: Port, pkeys: list[int]) -> int:
    valid = [index for index, pkey in enumerate(pkeys) if pkey & ~FULL_MEMBER]
    if fitting := [index for index in valid if config.pkey_index in (None, index)]:
        # Two limited members of a partition cannot talk to each other.
        return min(fitting, key=lambda index: not pkeys[index] & FULL_MEMBER)
    raise RailDown(
        f"{port} has no P_Key" + f" at index {config.pkey_index}" * (config.pkey_index is not None)
    )
