"""The keys of a config, each with its type, range and default. None means that the daemon decides.

A key's `Annotated` type lists the functions that convert the value as people write it, and the constraints
that msgspec then checks. A field that is not `Annotated` is not read as a plain key of the file.
"""

import contextlib
import ipaddress
from typing import Annotated, Final, cast

import msgspec

from fabric_core import limits
from fabric_core.config import values
from fabric_core.config.values import HostPort, count_bytes, seconds, size, whole
from fabric_core.crypto.policy import OFF, PREFERRED, REQUIRED, Policy
from fabric_core.limits import KIB, MIB

DEFAULT_PORT: Final = 7470
METRICS_PORT: Final = 9470
IP_KINDS: Final = ("tcp", "udp")
VERBS_KINDS: Final = ("ud", "rc")

Text = Annotated[str, values.text]
Name = Annotated[str, values.name]
Kind = Annotated[str, lambda value: values.text(value).lower(), values.one_of(*IP_KINDS, *VERBS_KINDS)]
Encryption = Annotated[str, lambda value: values.text(value).lower(), values.one_of(PREFERRED, REQUIRED, OFF)]
Port = Annotated[int, whole(1, 65535)]
Timeout = Annotated[float, seconds(0.1, 86400)]


class CommonRailConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The keys that a rail of any kind has."""

    name: Name
    kind: Kind = "tcp"
    address: Annotated[str, values.address] | None = None
    interface: Text | None = None
    subnet: Annotated[str, values.subnet] | None = None
    port: Port = DEFAULT_PORT
    links: Annotated[int, whole(1, limits.MAX_LINKS)] = 1
    priority: Annotated[int, whole(0, 1000)] = 1
    encryption: Encryption | None = None
    found: bool = False


class RailConfig(CommonRailConfig, frozen=True, kw_only=True):
    """One `[[rail]]`, or a rail that the daemon found. The keys added here are only for `ud` and `rc`."""

    device: Text | None = None
    ib_port: Annotated[int, whole(1, 255)] | None = None
    gid_index: Annotated[int, whole(0, 255)] | None = None
    mtu: Annotated[int, count_bytes, size(256, 4096)] | None = None
    pkey_index: Annotated[int, whole(0, 65535)] | None = None
    service_level: Annotated[int, whole(0, 15)] | None = None
    traffic_class: Annotated[int, whole(0, 255)] | None = None
    max_pairs: Annotated[int, whole(1, 65536)] = 64
    idle_timeout: Timeout = 30.0
    max_registered: Annotated[int, count_bytes, size(0, 1 << 50)] | None = None


class Config(msgspec.Struct, frozen=True, kw_only=True):
    node: Name | None = None
    socket: Text | None = None
    key_file: Annotated[tuple[str, ...], values.key_files] | None = None
    encryption: Encryption | None = None
    port: Port | None = None
    eager_limit: Annotated[int, count_bytes, size(0, limits.MAX_EAGER_LIMIT)] = 64 * KIB
    arena_size: Annotated[int, count_bytes, size(limits.MIN_ARENA, limits.MAX_ARENA)] = 64 * MIB
    memory_per_user: Annotated[int, count_bytes, size(limits.MIN_ARENA, 1 << 50)] | None = None
    direct_rings: Annotated[int, whole(0, 1024)] = 32
    direct_links: Annotated[int, whole(0, 1024)] = 64
    spin_us: Annotated[int, whole(0, limits.SECOND)] = 50
    peer_timeout: Timeout = 10.0
    metrics: Annotated[HostPort, lambda value: values.host_port(value, METRICS_PORT)] | None = None
    metrics_by_user: Annotated[bool, values.switch] = False
    rails: tuple[RailConfig, ...] = ()
    peers: dict[str, tuple[HostPort, ...]] = {}

    def policy(self, rail: RailConfig, address: str) -> Policy:
        """The encryption policy of a rail, whose default depends on the rail's address."""
        if chosen := rail.encryption or self.encryption:
            return cast(Policy, chosen)
        with contextlib.suppress(ValueError):  # a rail that is down has no address, and InfiniBand has a LID
            if ipaddress.ip_address(address).is_loopback:
                return OFF
        return PREFERRED
