"""Checks whether this code and config could take over from a running daemon, as that daemon's child.

Parent and child may be of any two releases, so their exchange may only ever gain optional fields. The child
reads `RunningDaemon` as JSON on stdin. It writes the config's text on stdout, or a refusal on stderr.
"""

import contextlib
import importlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import msgspec

from fabric_core.config import VERBS_KINDS, Config
from fabric_core.crypto.keyring import fingerprint
from fabric_core.crypto.policy import OFF
from fabric_core.limits import (
    OLDEST_STATE_VERSION,
    OLDEST_WIRE_VERSION,
    RING_VERSION,
    STATE_VERSION,
    WIRE_VERSION,
)
from fabric_core.wire.handshake import Advert
from fabricd import metrics
from fabricd.environment import load_setup, short_host_name
from fabricd.errors import StartupError
from fabricd.keys import load_keys
from fabricd.libcrypto import require_libcrypto
from fabricd.rails import nics
from fabricd.rails.base import FOUND_KINDS, PortTaken, RailDown, rail_class, sought_kinds
from fabricd.rails.discovery import find_rails
from fabricd.restart.peers import LivePeer, check_peers

OPTION: Final = "--check-takeover"
COLD_START: Final = "Stop the daemon and start it anew, once its jobs have ended"


class RunningDaemon(msgspec.Struct):
    """What the check needs to know of the running daemon."""

    node: str
    socket: str
    activated: bool  # systemd made the socket
    state_version: int
    ring_version: int | None  # None if no endpoint is open
    wire_version: int | None  # None if no peer is joined
    rails: list[tuple[str, str, int]]  # the kind, address and port of each open rail
    metrics_port: int | None
    peers: list[LivePeer] = []  # the peers that must stay within reach


def check_takeover(config_path: Path | None, running: RunningDaemon) -> str:
    """Return the text of the config. Raises `StartupError` if the takeover would fail."""
    check_formats(running)
    setup = load_setup(config_path, None, running.socket if running.activated else None)
    # A running node keeps its short name, although a new one would take the full name under [peers].
    if running.node not in (setup.node, setup.config.node or short_host_name()):
        raise StartupError(f'`node` would change from "{running.node}" to "{setup.node}". {COLD_START}')
    if os.path.realpath(setup.socket) != os.path.realpath(running.socket):
        raise StartupError(f"`socket` would change from {running.socket} to {setup.socket}. {COLD_START}")
    config = setup.config
    keys = [fingerprint(key) for key in load_keys(config)]
    require_libcrypto(config)
    adverts = list(_adverts(config))
    check_peers(running.peers, keys, adverts)
    if any(advert.encryption != OFF for advert in adverts):
        importlib.import_module("fabric_core.crypto.noise")
    for kind in {*FOUND_KINDS, *(rail.kind for rail in config.rails)}:
        rail_class(kind)
    with contextlib.ExitStack() as taken:  # hold the metrics' port, to find a rail that wants it too
        if config.metrics is not None:
            importlib.import_module("fabricd.metrics.families")
            held = config.metrics.port == running.metrics_port
            taken.enter_context(metrics.listen(config.metrics._replace(port=0) if held else config.metrics))
        with contextlib.suppress(RailDown):
            _check_ports(config, running)
    return setup.text


def check_formats(running: RunningDaemon) -> None:
    if not OLDEST_STATE_VERSION <= running.state_version <= STATE_VERSION:
        raise StartupError(
            f"the running daemon saves its state in format {running.state_version}, and the installed "
            f"release reads formats {OLDEST_STATE_VERSION} to {STATE_VERSION}. {COLD_START}"
        )
    if running.ring_version not in (None, RING_VERSION):
        raise StartupError(
            f"the open endpoints use shared-memory format {running.ring_version}, and the installed "
            f"release uses format {RING_VERSION}. Restart when none is open"
        )
    if running.wire_version and not OLDEST_WIRE_VERSION <= running.wire_version <= WIRE_VERSION:
        raise StartupError(
            f"the installed release does not speak version {running.wire_version} of the protocol, "
            f"which the peers use, but {OLDEST_WIRE_VERSION} to {WIRE_VERSION}. {COLD_START}"
        )


def _adverts(config: Config) -> Iterator[Advert]:
    """The rails that the new daemon would open, in enough detail to tell which peers they would join."""
    rails = list(config.rails)
    for kind in sought_kinds(config):
        with contextlib.suppress(RailDown):
            rails += rail_class(kind).find(config, {})
    for rail in rails:
        with contextlib.suppress(RailDown):
            address = "" if rail.kind in VERBS_KINDS else nics.locate(rail).address
            yield Advert(
                rail.name, rail.kind, address, found=rail.found, encryption=config.policy(rail, address)
            )


def _check_ports(config: Config, running: RunningDaemon) -> None:
    rails = [rail for rail in config.rails if rail.kind not in VERBS_KINDS]
    if all(rail.kind in VERBS_KINDS for rail in config.rails) and (config.port or config.key_file):
        rails = find_rails(config, nics.list_nics(), {})
    owners: dict[tuple[str, str, int], str] = {}
    for rail in rails:
        try:
            nic = nics.locate(rail)
        except RailDown:
            continue  # no obstacle: the rail would just start as down
        binding = rail.kind, nic.address, rail.port
        if (owner := owners.setdefault(binding, rail.name)) != rail.name and not rail.found:
            raise StartupError(
                f'rails "{owner}" and "{rail.name}" would both use {rail.kind} port {rail.port} of '
                f'{nic.address}. Give one of them another "port"'
            )
        if binding in running.rails:
            continue
        stream = rail.kind == "tcp"
        with socket.socket(nic.family, socket.SOCK_STREAM if stream else socket.SOCK_DGRAM) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, stream)
            try:
                probe.bind((nic.address, rail.port))
            except OSError as error:
                if isinstance(failure := nics.bind_failure(error, rail, nic), PortTaken):
                    raise StartupError(f'rail "{rail.name}": {failure}') from None
