"""From TOML to a `Config`: checks each key against the model, and then the rules between keys."""

import difflib
import ipaddress
import re
import tomllib
from typing import Annotated, Any, Final, get_args, get_origin

import msgspec

from fabric_core import limits
from fabric_core.config import values
from fabric_core.config.model import (
    DEFAULT_PORT,
    IP_KINDS,
    VERBS_KINDS,
    CommonRailConfig,
    Config,
    Name,
    RailConfig,
)
from fabric_core.config.values import ConfigError, HostPort, shown


def _keys(table: type[msgspec.Struct]) -> dict[str, Any]:
    """The annotated type of each key, without any `| None`."""
    fields = msgspec.structs.fields(table)
    kinds = [(field.name, kind) for field in fields for kind in (field.type, *get_args(field.type))]
    return {key: kind for key, kind in kinds if get_origin(kind) is Annotated}


TOP_KEYS: Final = _keys(Config)
RAIL_KEYS: Final = _keys(RailConfig)


def parse_config(text: str) -> Config:
    """Raises `ConfigError` at the first mistake."""
    table = _load(text.removeprefix("\ufeff"))
    rails, peers = table.pop("rail", []), table.pop("peers", {})
    top = _read_table(table, TOP_KEYS, "")
    port = top.get("port", DEFAULT_PORT)
    config = Config(**top, rails=_read_rails(rails, port), peers=_read_peers(peers, port))
    if config.memory_per_user is not None and config.memory_per_user < config.arena_size:
        raise ConfigError("memory_per_user is less than arena_size, so no endpoint could open")
    if config.key_file is None:
        _require_loopback(config.rails)
    return config


def _load(text: str) -> dict[str, Any]:
    if len(text) > limits.MAX_CONFIG:
        raise ConfigError(f"the config is over the limit of {limits.MAX_CONFIG // limits.MIB} MiB")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError("not valid TOML: it is nested too deeply") from None
    except ValueError as error:
        position = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(position[1]) - 1] if position else text.rstrip().rpartition("\n")[2]
        hint = ". Text and sizes with a unit go in straight quotes" if "=" in line and '"' not in line else ""
        raise ConfigError(f"not valid TOML: {error}: {line.strip()[:60]!r}{hint}") from None


def _read(kind: Any, key: str, typed: object, where: str) -> Any:
    value = typed
    for rule in kind.__metadata__:
        try:
            value = rule(value) if callable(rule) else msgspec.convert(value, kind)
        except ConfigError as error:
            raise ConfigError(f"{where}{key} = {shown(typed)}: {error}") from None
        except msgspec.ValidationError:
            hint = ", without quotes" * (isinstance(value, str) and not rule.pattern)
            raise ConfigError(f"{where}{key} = {shown(typed)}: expected {rule.description}{hint}") from None
    return value


def _read_table(table: dict[str, Any], kinds: dict[str, Any], where: str) -> dict[str, Any]:
    for key in table:
        if key in kinds:
            continue
        if key in TOP_KEYS:
            raise ConfigError(f'{where}"{key}" belongs at the top of the file, above every [table]')
        if key in RAIL_KEYS:
            hint = 'Did you mean "node"? ' if key == "name" else ""
            raise ConfigError(f'unknown key "{key}". {hint}"{key}" belongs under a [[rail]]')
        known = [*kinds] if where else [*kinds, "rail", "peers"]
        nearest = difflib.get_close_matches(key[: limits.MAX_NAME].lower(), known, n=1, cutoff=0.5)
        hint = f'Did you mean "{nearest[0]}"?' if nearest else f"Use one of {', '.join(known)}"
        raise ConfigError(f"{where}unknown key {shown(key)}. {hint}")
    return {key: _read(kinds[key], key, value, where) for key, value in table.items()}


def _read_rails(tables: object, port: int) -> tuple[RailConfig, ...]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ConfigError("each rail is a table that starts with [[rail]], in double brackets")
    if len(tables) > limits.MAX_RAILS:
        raise ConfigError(f"{len(tables)} rails are over the limit of {limits.MAX_RAILS}")
    rails = tuple(_read_rail(table, number, port) for number, table in enumerate(tables, 1))
    for number, rail in enumerate(rails):
        for other in rails[:number]:
            if rail.name == other.name:
                raise ConfigError(f'two rails have the name "{rail.name}". Give each its own')
            if rail.kind in IP_KINDS and _binding(rail) == _binding(other):
                raise ConfigError(
                    f'rails "{other.name}" and "{rail.name}" would bind the same address and port '
                    f'{rail.port}. Give one another "port", or set "links" for more streams'
                )
    return rails


def _binding(rail: RailConfig) -> tuple[object, ...]:
    return rail.kind, rail.address, rail.interface, rail.subnet, rail.port


def _read_rail(table: dict[str, Any], number: int, port: int) -> RailConfig:
    where = f"rail {shown(table['name'])}: " if "name" in table else f"rail number {number}: "
    keys = _read_table(table, RAIL_KEYS, where)
    kind = keys.get("kind", "tcp")
    given = [key for key in ("address", "interface", "subnet") if key in keys]
    if "name" not in keys:
        raise ConfigError(f'{where}it needs a "name". Rails of the same name are joined')
    if len(given) > 1:
        raise ConfigError(f'{where}give only one of "{given[0]}" and "{given[1]}"')
    if kind in IP_KINDS:
        for key in RAIL_KEYS:
            if key in keys and key not in CommonRailConfig.__struct_fields__:
                raise ConfigError(f'{where}"{key}" is for kinds ud and rc, and this rail is {kind}')
        if not given:
            raise ConfigError(f'{where}it needs an "address", an "interface" or a "subnet"')
    if keys.get("mtu", 256).bit_count() != 1:
        raise ConfigError(f"{where}mtu = {shown(table['mtu'])}: expected 256, 512, 1024, 2048 or 4096")
    if kind != "tcp" and keys.get("links", 1) != 1:
        raise ConfigError(f'{where}"links" counts TCP streams, and this rail is {kind}')
    return RailConfig(**{"port": port, "priority": 0 if kind in VERBS_KINDS else 1, **keys})


def _read_peers(table: object, port: int) -> dict[str, tuple[HostPort, ...]]:
    if not isinstance(table, dict):
        raise ConfigError('peers are a table: [peers], then a line such as b = ["198.18.0.2"] for each')
    host_port = Annotated[HostPort, lambda value: values.host_port(value, port)]
    peers = {}
    for key, entry in table.items():
        if isinstance(entry, dict):
            raise ConfigError(
                f"[peers] {shown(key)}: expected a list of addresses. A name with a dot goes in quotes"
            )
        if key in TOP_KEYS and not isinstance(entry, list):
            raise ConfigError(f'[peers] "{key}" belongs at the top of the file, above every [table]')
        node = _read(Name, "name", key, "[peers] ")
        # A peer with an empty list is still dialled at start, by its name.
        entries = (entry or [node]) if isinstance(entry, list) else [entry]
        peers[node] = tuple(_read(host_port, node, one, "[peers] ") for one in entries)
    return peers


def _require_loopback(rails: tuple[RailConfig, ...]) -> None:
    for rail in rails:
        network = rail.address or rail.subnet
        local = ipaddress.ip_network(network).is_loopback if network else rail.interface == "lo"
        if rail.kind in VERBS_KINDS or not local:
            raise ConfigError(
                f'rail "{rail.name}" reaches beyond loopback, which needs a "key_file". '
                "Make one with `fabricctl keygen FILE`"
            )
