"""The first contact with a peer, of which only an address or a name is known."""

import asyncio
import ipaddress
from collections.abc import Callable
from typing import Final

from fabric_core.config import DEFAULT_PORT, HostPort
from fabric_core.errors import ProtocolError
from fabric_core.wire.handshake import Advert
from fabricd.network.book import AddressBook, locators_of
from fabricd.network.dead_ends import ONLY_LOOPBACK, OTHER_VERSION, is_dead_end
from fabricd.network.lookup import look_up_node
from fabricd.network.pairing import ip_of
from fabricd.network.remote import RemoteNode
from fabricd.network.retry import Retry, cause
from fabricd.rails.base import INTRODUCTION, Rail

STAGGER: Final = 0.25  # seconds between the first tries of addresses from the address book

Key = tuple[HostPort, str]  # an address, and a kind of rail


class Seed:
    """Asks one address, over one kind of rail, for the peer's rails, until a link is up."""

    def __init__(
        self,
        remote: RemoteNode,
        host_port: HostPort,
        kind: str,
        warn: Callable[[str], None],
        on_failure: Callable[[], None],
    ) -> None:
        self.reason = ""
        self.located = False  # the host's name has resolved to an address
        self.retry = Retry(self, self._introduce)
        self._remote = remote
        self._warn = warn
        self._on_failure = on_failure
        self._host_port = host_port
        self._kind = kind
        self._told: set[str] = set()

    def reset(self) -> None:
        self.reason = ""
        self.retry.failures = 0
        self._told.clear()

    async def _introduce(self) -> None:
        mine = [rail for rail in self._remote.local.rails.values() if rail.config.kind == self._kind]
        rails = {rail: ip for rail in mine if not rail.failure and (ip := ip_of(rail.advert))}
        if not rails:
            raise OSError("; ".join(f"rail {rail.name} is down: {rail.failure}" for rail in mine))
        loopback_only = all(ip.ip.is_loopback for ip in rails.values())
        asks = []
        own = [str(ip.ip) for ip in rails.values() if not ip.is_loopback]
        for address in await look_up_node(self._host_port.host, self._remote.config, own):
            self.located = True
            target = ipaddress.ip_address(address)
            able = [rail for rail, ip in rails.items() if ip.version == target.version]
            near = [rail for rail in able if target in rails[rail].network]
            if target.is_loopback or not loopback_only:
                routed = [rail for rail in able if rail.leads_to(address)]
                asks += [(rail, address) for rail in near[:1] or routed or able]
        if not asks and loopback_only:
            if self._remote.config.key_file is None:
                raise OSError(f"{ONLY_LOOPBACK}, since it has no key_file")
            raise OSError(f"{ONLY_LOOPBACK}. Give it one on a NIC that is up and has an address")
        if not asks:
            raise OSError(OTHER_VERSION)
        reasons = await asyncio.gather(*(self._ask(*ask) for ask in asks))
        if all(reasons):
            raise OSError("; ".join(dict.fromkeys(reasons)))
        self.reason = ""

    async def _ask(self, rail: Rail, address: str) -> str:
        target = Advert("", self._kind, address, self._host_port.port)
        call = self._remote.call(rail, target, INTRODUCTION, self.retry.failures, lambda: True)
        self._remote.asking[call.greeting.nonce] = HostPort(address, self._host_port.port)
        try:
            await rail.dial(call)
        except (OSError, ProtocolError) as error:
            if address == self._host_port.host:
                return cause(error)
            if address == "127.0.1.1":  # where Debian's installer puts a machine's own name
                return f"the name resolves to {address}, this machine. Fix /etc/hosts, or use [peers]"
            return f"at {address}: {cause(error)}"
        finally:
            del self._remote.asking[call.greeting.nonce]
        return ""

    # The `Goal` of `retry`.

    def needed(self) -> bool:
        return self._remote.sought and not self._remote.linked

    def urgent(self) -> bool:
        return False

    def longest_pause(self) -> float:
        return self._remote.longest_pause()

    def failed(self, reason: str) -> None:
        self.reason = f'cannot reach node "{self._remote.name}" ({self._kind} {self._host_port}): {reason}'
        if reason not in self._told and len(self._told) < 4 and not self._remote.joined:
            self._told.add(reason)
            self._warn(self.reason)
        self._on_failure()


class Seeds:
    """The seeds of one peer, in two tiers: the addresses given for it, and those in the address book.

    A listed peer is first tried at its addresses under `[peers]`. Any other peer is first tried where the
    book has it, and then by its name. The second tier starts only when all of the first has failed.
    """

    def __init__(
        self,
        remote: RemoteNode,
        book: AddressBook,
        warn: Callable[[str], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._remote = remote
        self._book = book
        self._warn = warn
        self._on_failure = on_failure
        self._seeds: dict[Key, Seed] = {}

    @property
    def reasons(self) -> list[str]:
        """Why each seed has failed, or "" for one that has not."""
        return [seed.reason for seed in self._seeds.values()]

    @property
    def route_reasons(self) -> list[str]:
        """`reasons`, without those of names that do not resolve, which say nothing about routes."""
        seeds = self._seeds.values()
        return [seed.reason for seed in seeds if seed.located or not seed.reason or is_dead_end(seed.reason)]

    @property
    def located(self) -> bool:
        return any(seed.located for seed in self._seeds.values())

    def start(self, delay: float, only_new: bool = False) -> None:
        if not self._remote.sought or self._remote.linked:
            return
        former, self._seeds = self._seeds, {}
        for keys, stagger in self._tiers():
            for turn, key in enumerate(key for key in keys if key not in self._seeds):
                if key in former:
                    seed = self._seeds[key] = former.pop(key)
                    if only_new:
                        continue
                else:
                    seed = self._seeds[key] = Seed(self._remote, *key, self._warn, self._failed)
                seed.retry.start(delay + turn * stagger)
            if not all(self.reasons):
                break
        for seed in former.values():
            seed.retry.stop()

    def stop(self) -> None:
        for seed in self._seeds.values():
            seed.retry.stop()

    def reset(self) -> None:
        for seed in self._seeds.values():
            seed.reset()

    def _failed(self) -> None:
        self.start(0, only_new=True)
        self._on_failure()

    def _tiers(self) -> list[tuple[list[Key], float]]:
        remote, config = self._remote, self._remote.config
        kinds = sorted({rail.config.kind for rail in remote.local.rails.values() if rail.introduces})
        # Skip our own addresses, which a peer behind NAT may list too. Also skip a listed peer's known rails,
        # which are dialled as links.
        spared = locators_of(remote.local.adverts) + (locators_of(remote.adverts) if remote.listed else ())
        told = [locator for locator in self._book.locators(remote.name) if locator not in spared]
        learned = [(HostPort(host, port), kind) for kind, host, port in told if kind in kinds], STAGGER
        host_ports = config.peers.get(remote.name) or (HostPort(remote.name, config.port or DEFAULT_PORT),)
        given = [(host_port, kind) for kind in kinds for host_port in host_ports], 0.0
        return [given, learned] if remote.listed else [learned, given]
