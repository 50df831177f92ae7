"""Messages between daemons, by topic, over the trunk."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec

from fabric_core.node.node import Node

log = logging.getLogger(__name__)


class Notes:
    """Notes are reliable and ordered within an epoch. A note on an unknown topic is dropped."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._handlers: dict[str, Callable[[str, Any], object]] = {}

    def on(self, topic: str, handler: Callable[[str, Any], object]) -> None:
        """`handler` takes the peer's name and the body."""
        self._handlers[topic] = handler

    def send(self, peer_name: str, topic: str, body: object) -> None:
        self.node.send_note(peer_name, msgspec.msgpack.encode((topic, body)))

    def dispatch(self, peer_name: str, payload: bytes) -> None:
        try:
            topic, body = msgspec.msgpack.decode(payload, type=tuple[str, Any])
            if topic in self._handlers:
                self._handlers[topic](peer_name, body)
        except (ValueError, TypeError, LookupError, RecursionError, msgspec.DecodeError) as error:
            peer = self.node.peers[peer_name]
            peer.strays += 1
            if peer.strays.bit_count() == 1:
                log.warning('dropped a malformed note from node "%s": %r', peer_name, error)
