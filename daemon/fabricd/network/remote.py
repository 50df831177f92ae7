"""What this node knows of another node, as far as dialling needs it."""

from collections.abc import Callable
from typing import Final

import msgspec

from fabric_core.config import Config, HostPort
from fabric_core.node.node import Node
from fabric_core.wire.handshake import Advert
from fabricd.network.local import LocalRails
from fabricd.rails.base import Call, Rail

PEERS_PER_SECOND: Final = 100  # the rate at which a large cluster's absent peers are dialled


class RemoteNode:
    def __init__(
        self, name: str, config: Config, node: Node, local: LocalRails, on_link_failure: Callable[[str], None]
    ) -> None:
        self.name = name
        self.config = config
        self.node = node
        self.local = local
        self.on_link_failure = on_link_failure
        self.listed = name in config.peers
        self.we_are_lower = node.name < name
        self.adverts: tuple[Advert, ...] = ()
        self.version = 0  # the wire version of its last handshake
        self.keys: tuple[str, ...] = ()  # the fingerprints of the keys that it accepted then
        self.drained: frozenset[str] = frozenset()  # the rails that its administrator has drained
        self.routes: dict[str, HostPort] = {}  # where a rail answered, if NAT makes that differ
        self.asking: dict[bytes, HostPort] = {}  # the introductions under way, by nonce

    @property
    def joined(self) -> bool:
        return self.name in self.node.peers and self.node.peers[self.name].joined

    @property
    def linked(self) -> bool:
        return self.joined and bool(self.node.peers[self.name].trunk.links)

    @property
    def sought(self) -> bool:
        """Whether to dial the node: it is listed, joined, or wanted by a client."""
        wanted = self.name in self.node.peers and self.node.peers[self.name].wanted
        return self.local.running and (self.listed or self.joined or wanted)

    @property
    def at_stake(self) -> bool:
        """Whether the node is joined but has no link, so that `peer_timeout` is running."""
        return self.joined and not self.linked

    def longest_pause(self) -> float:
        if self.at_stake:
            return min(0.25, self.config.peer_timeout / 16)
        return 1.0 if self.joined else max(1.0, len(self.config.peers) / PEERS_PER_SECOND)

    def learn(self, adverts: tuple[Advert, ...]) -> None:
        for advert in self.adverts:
            if advert not in adverts:
                self.routes.pop(advert.name, None)
        self.adverts = adverts

    def route(self, theirs: Advert) -> Advert:
        """The peer's advert, with the address at which this node can really reach it."""
        if (host_port := self.routes.get(theirs.name)) is None:
            return theirs
        prefix = theirs.prefix if (":" in host_port.host) == (":" in theirs.address) else 32
        return msgspec.structs.replace(theirs, address=host_port.host, port=host_port.port, prefix=prefix)

    def call(self, rail: Rail, target: Advert, index: int, failures: int, needed: Callable[[], bool]) -> Call:
        greeting = self.local.greeting(rail, self.name, index)
        return Call(greeting, self.node.generation, target, failures, needed)
