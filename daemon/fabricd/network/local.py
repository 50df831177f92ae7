"""This node's rails: finds them, opens them, and follows their NICs."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from typing import Final

from fabric_core.config import RailConfig
from fabric_core.limits import MAX_RAILS
from fabric_core.release import VERSION
from fabric_core.wire.handshake import NONCE_SIZE, Advert, Greeting
from fabricd.errors import StartupError
from fabricd.rails import netlink, nics, routing
from fabricd.rails.base import (
    INTRODUCTION,
    ConnectionManager,
    PortTaken,
    Rail,
    RailDown,
    rail_class,
    sought_kinds,
    where,
)

CALM_INTERVAL: Final = 5.0  # seconds between checks when all is well; the kernel announces changes at once
RETRY_INTERVAL: Final = 1.0

log = logging.getLogger(__name__)


class LocalRails:
    """Keeps every rail open that can be.

    It calls `closing` before it closes a rail, and `reviewed` after each check, with whether any rail
    changed.
    """

    def __init__(
        self, manager: ConnectionManager, closing: Callable[[Rail], None], reviewed: Callable[[bool], None]
    ) -> None:
        self.rails: dict[str, Rail] = {}
        self.adverts: tuple[Advert, ...] = ()
        self.notices: list[str] = []
        self.drained: set[str] = set()
        self.running = False
        self._manager = manager
        self._closing = closing
        self._reviewed = reviewed
        self._open: tuple[str, ...] = ()
        self._timer: asyncio.TimerHandle | None = None
        self._netlink: socket.socket | None = None
        self._started = False
        self._sought = sought_kinds(manager.config)

    def start(self, cold: bool) -> None:
        """Open the rails. A `cold` start has no jobs to keep, so a taken port raises `StartupError`."""
        self._netlink = netlink.watch()
        self._started = True
        routing.forget()
        if self._netlink is not None:
            asyncio.get_running_loop().add_reader(self._netlink.fileno(), self._hear_kernel, self._netlink)
        for config in self._manager.config.rails:
            self._add(config)
        try:
            self._review(cold)
        except StartupError:
            self.stop()  # at the interpreter's exit, a verbs rail would close out of order, with errors
            raise
        self.running = True
        for rail in self.rails.values():  # only now, so that a failed start logs a single line
            self._announce(rail)

    def stop(self) -> None:
        self.running = self._started = False
        if self._timer is not None:
            self._timer.cancel()
        if self._netlink is not None:
            asyncio.get_running_loop().remove_reader(self._netlink.fileno())
            self._netlink.close()
            self._netlink = None
        for rail in self.rails.values():
            self._close(rail, "the daemon is stopping")

    def greeting(self, rail: Rail, peer: str, index: int) -> Greeting:
        standing, nonce = self._manager.node.standing(peer), os.urandom(NONCE_SIZE)
        # Never encrypted: it carries no message, and one rail's policy must not hide the other rails.
        if index == INTRODUCTION:
            return Greeting(standing, peer, rail.name, index, nonce, self.adverts, VERSION)
        return Greeting(
            standing,
            peer,
            rail.name,
            index,
            nonce,
            (rail.advert,),
            VERSION,
            rail.advert.encryption,
            lends=rail.lends,
        )

    def review_in(self, delay: float) -> None:
        loop = asyncio.get_running_loop()
        if not self._started or (self._timer is not None and self._timer.when() <= loop.time() + delay):
            return
        if self._timer is not None:
            self._timer.cancel()
        self._timer = loop.call_later(delay, self._review)

    def _hear_kernel(self, watcher: socket.socket) -> None:
        routing.forget()
        self.review_in(RETRY_INTERVAL if netlink.concerns_only_routes(watcher) else 0.01)

    def _review(self, cold: bool = False) -> None:
        self._timer = None
        self.review_in(CALM_INTERVAL)
        self._find()
        opened = [self._tend(rail, cold) for rail in self.rails.values()]
        adverts = tuple(rail.advert for rail in self.rails.values())
        now_open = tuple(name for name, rail in self.rails.items() if not rail.failure)
        if len(now_open) < len(self.rails):
            self.review_in(RETRY_INTERVAL)
        changed = any(opened) or (adverts, now_open) != (self.adverts, self._open)
        self.adverts, self._open = adverts, now_open
        self._reviewed(changed)

    def _add(self, config: RailConfig) -> None:
        self.rails[config.name] = rail_class(config.kind)(config, self._manager)

    def _find(self) -> None:
        self.notices = [nics.NO_NETLINK] if self._netlink is None and self._sought else []
        for kind in self._sought:
            known = {name: rail.config for name, rail in self.rails.items()}
            try:
                every = rail_class(kind).find(self._manager.config, known)
            except RailDown as why:
                self.notices.append(str(why))
                continue
            earlier = [name for name, config in known.items() if config.found and config.kind == kind]
            room = MAX_RAILS - len(known) + len(earlier)
            if len(every) > room:
                self.notices.append(f"only {MAX_RAILS} rails are used. Choose them with [[rail]]")
            found = {config.name: config for config in every[:room]}
            for name in earlier:
                if found.get(name) != known[name]:
                    log.info("rail %s is gone: its address was removed or changed", name)
                    self._close(self.rails[name], "its address is gone")
                    del self.rails[name]
            for name, config in found.items():
                if name not in self.rails:
                    self._add(config)

    def _tend(self, rail: Rail, cold: bool) -> bool:
        """Check an open rail, or try to open a closed one. Returns whether it has just been opened."""
        if not rail.failure:
            try:
                rail.check()
                return False
            except RailDown as why:
                log.warning("rail %s is down: %s", rail.name, why)
                self._close(rail, str(why))
        try:
            rail.open()
            failure = ""
        except RailDown as why:
            if cold and isinstance(why, PortTaken):
                raise StartupError(f'rail "{rail.name}": {why}') from None
            failure = str(why)
        if failure != rail.failure:
            rail.failure = failure
            if self.running:
                self._announce(rail)
        return not failure

    def _announce(self, rail: Rail) -> None:
        if rail.failure:
            log.warning("rail %s is down: %s", rail.name, rail.failure)
        else:
            log.info("rail %s is up: %s %s", rail.name, rail.config.kind, where(rail.advert))

    def _close(self, rail: Rail, reason: str) -> None:
        if not rail.failure:
            rail.failure = reason
            self._closing(rail)
            rail.close()
