"""Constraints on single values, and readers that give a value its normal form or say what to write."""

import ipaddress
import re
from fractions import Fraction
from typing import Final, NamedTuple

from msgspec import Meta

from fabric_core.addresses import is_name
from fabric_core.limits import MAX_KEYS, MAX_NAME

_SIZE: Final = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)")
_UNITS: Final = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("i", 1024), ("b", 1000))
}
_HOST_PORT: Final = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")
_HOST_NAME: Final = re.compile(r"(?:[A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?")


class ConfigError(ValueError):
    """The config is wrong. The message is one line that names the key, the value and the fix."""


class HostPort(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def shown(value: object) -> str:
    """Format a value much as it was typed, and safely for one line of a terminal."""
    if isinstance(value, bool):
        return str(value).lower()
    typed = f'"{repr(value)[1:-1]}"' if isinstance(value, str) else str(value)
    return typed if len(typed) <= 60 else typed[:57] + "..."


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ConfigError("expected one line of text, in quotes")
    return value.strip()


def name(value: object) -> str:
    if not is_name(word := text(value)):
        raise ConfigError(f"a name is 1 to {MAX_NAME} of A-Z, a-z, 0-9, '.', '_' and '-'")
    return word


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError("expected true or false, without quotes")
    return value


def key_files(value: object) -> tuple[str, ...]:
    paths = value if isinstance(value, list) else [value]
    if not 1 <= len(paths) <= MAX_KEYS:
        raise ConfigError(f"expected a path, or a list of 1 to {MAX_KEYS} with the one to use first")
    return tuple(map(text, paths))


def one_of(*choices: str) -> Meta:
    return Meta(pattern=f"^({'|'.join(choices)})$", description=f"one of {', '.join(choices)}")


def whole(least: int, most: int) -> Meta:
    return Meta(ge=least, le=most, description=f"a whole number from {least} to {most}")


def seconds(least: float, most: float) -> Meta:
    return Meta(ge=least, le=most, description=f"a number of seconds from {least:g} to {most:g}")


def size(least: int, most: int) -> Meta:
    return Meta(ge=least, le=most, description=f"a size from {_in_units(least)} to {_in_units(most)}")


def _in_units(count: int) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if count and count % _UNITS[unit.lower()] == 0:
            return f"{count // _UNITS[unit.lower()]}{unit}"
    return str(count)


def count_bytes(value: object) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, str) or not (match := _SIZE.fullmatch(value.strip().lower())):
        raise ConfigError('expected a whole number of bytes, or a number with a unit such as "64KiB"')
    if match[2] not in _UNITS:
        raise ConfigError("unknown unit. Use B, KiB, MiB, GiB or TiB, or kB, MB, GB or TB")
    return int(Fraction(match[1]) * _UNITS[match[2]])


def address(value: object) -> str:
    word = text(value)
    try:
        parsed = ipaddress.ip_address(word.removeprefix("[").removesuffix("]"))
    except ValueError:
        hint = 'A network goes under "subnet"' if "/" in word else 'A NIC goes under "interface"'
        raise ConfigError(f'expected an IP address. {hint}, and a port under "port"') from None
    if parsed.is_unspecified or parsed.is_multicast:
        raise ConfigError("a rail binds the address of one NIC. To use every NIC, give no [[rail]]")
    if parsed.version == 6 and (parsed.is_link_local or "%" in word):
        raise ConfigError("a link-local IPv6 address cannot carry a rail. Give the NIC one in fd00::/8")
    return str(parsed)


def subnet(value: object) -> str:
    word = text(value)
    try:
        if "/" in word:
            return str(ipaddress.ip_network(word, strict=False))
    except ValueError:
        pass
    raise ConfigError('expected a network and its prefix length, such as "198.18.0.0/24"')


def host_port(value: object, default_port: int) -> HostPort:
    word = text(value)
    match = _HOST_PORT.fullmatch(word)
    host = (match["v6"] or match["host"]) if match else word  # a bare IPv6 address does not match
    number = int(match["port"]) if match and match["port"] else default_port
    try:
        host = str(ipaddress.ip_address(host))
    except ValueError:
        if len(host) > 253 or not _HOST_NAME.fullmatch(host) or host.replace(".", "").isdigit():
            raise ConfigError('expected "host", "host:port" or "[IPv6 address]:port"') from None
    if not 1 <= number <= 65535:
        raise ConfigError("a port is from 1 to 65535")
    return HostPort(host, number)
