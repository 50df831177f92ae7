"""A config, once it is read. None stands where the daemon supplies the default."""

from typing import Final, NamedTuple

import msgspec

from fabric_core.limits import KIB, MIB

DEFAULT_PORT: Final = 7470
IP_KINDS: Final = ("tcp", "udp")
VERBS_KINDS: Final = ("ud", "rc")


class HostPort(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class RailConfig(msgspec.Struct, frozen=True, kw_only=True):
    """One `[[rail]]`, or a rail that the daemon found."""

    name: str
    kind: str = "tcp"
    address: str | None = None
    interface: str | None = None
    subnet: str | None = None
    port: int = DEFAULT_PORT
    links: int = 1
    priority: int = 1
    found: bool = False  # no key of the file
    device: str | None = None
    ib_port: int | None = None
    gid_index: int | None = None
    mtu: int | None = None
    pkey_index: int | None = None
    service_level: int | None = None
    traffic_class: int | None = None
    max_pairs: int = 64
    idle_timeout: float = 30.0
    max_registered: int = 1024 * MIB


class Config(msgspec.Struct, frozen=True, kw_only=True):
    node: str | None = None
    socket: str | None = None
    key_file: str | None = None
    port: int | None = None
    eager_limit: int = 64 * KIB
    arena_size: int = 64 * MIB
    memory_per_user: int | None = None
    spin_us: int = 50
    peer_timeout: float = 10.0
    metrics: HostPort | None = None
    rails: tuple[RailConfig, ...] = ()
    peers: dict[str, tuple[HostPort, ...]] = {}
