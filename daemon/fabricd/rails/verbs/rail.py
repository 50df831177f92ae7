"""What the two kinds of verbs rail share: finding a port, opening it and describing it."""

import asyncio
import functools
from abc import abstractmethod
from collections.abc import Container, Coroutine
from typing import Any, ClassVar, TypeVar

import msgspec

from fabric_core.config import Config, RailConfig
from fabricd.rails.base import ConnectionManager, Rail, RailDown
from fabricd.rails.nics import list_nics
from fabricd.rails.verbs import library, ports
from fabricd.rails.verbs.device import Device
from fabricd.rails.verbs.ports import Port
from fabricd.rails.verbs.queues import Poster

T = TypeVar("T")

shared_poster = functools.cache(Poster)


def describe_failure(completion: Any) -> str:
    status: str = library.load().cqe_status_to_str(completion.status)
    return status.lower()


def read_detail(detail: object, kind: type[T]) -> T:
    """Raises `OSError`."""
    try:
        return msgspec.convert(detail, kind)
    except msgspec.ValidationError as error:
        raise OSError(f"the peer's RDMA address is malformed: {error}") from error


def _usable_ports(config: RailConfig) -> list[Port]:
    present = ports.list_ports()
    if not library.is_installed():
        raise RailDown(library.NOT_INSTALLED + f", and {ports.NO_DEVICE}" * (not present))
    return ports.candidates(config, present)


class VerbsRail(Rail):
    """A rail on one port of an RDMA device. A fault of the port or of a shared queue reopens all of it."""

    kind: ClassVar[str]
    device: Device  # while it is open

    def __init__(self, config: RailConfig, manager: ConnectionManager) -> None:
        super().__init__(config, manager)
        self.is_open = False
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    def find(cls, config: Config, known: Container[str]) -> list[RailConfig]:
        try:
            found = _usable_ports(RailConfig(name=cls.kind))
            if config.key_file is None:
                raise RailDown('it reaches beyond loopback, which needs a "key_file"')
            library.load()
        except RailDown as reason:
            raise RailDown(f"RDMA is off: {reason}") from reason
        return [
            RailConfig(
                name=f"{port.device}.{port.number}-{cls.kind}",
                kind=cls.kind,
                priority=0,
                found=True,
                device=port.device,
                ib_port=port.number,
            )
            for port in found
        ]

    @abstractmethod
    def start(self) -> dict[str, int]:
        """Make the queues, leaving their undoing to `device.cleanup`. Returns what to add to the advert."""

    def open(self) -> None:
        self.device = device = self._open_device()
        place = device.place
        try:
            prefixes = {nic.ip.ip: nic.prefix for nic in list_nics()}
            with library.trying(f"make queues on {place.port}"):
                queues = self.start()
        except RailDown:
            device.close()
            raise
        self.is_open = True
        nic = f"{place.port.device}.{place.port.number}"
        detail = device.address.detail() | queues
        self.advert = self.describe(str(place.gid.ip), 0, prefixes.get(place.gid.ip, 0), nic=nic, **detail)

    def check(self) -> None:
        self.device.check()

    def close(self) -> None:
        self.is_open = False
        for task in self._tasks:
            task.cancel()
        self.device.close()

    def report(self) -> dict[str, Any]:
        if not self.is_open:
            return {"device": self.config.device}
        place = self.device.place
        return {
            "device": place.port.device,
            "ib_port": place.port.number,
            "gid": str(place.gid.ip),
            "gid_index": place.gid.place,
            "lid": place.lid,
            "pkey": place.pkey,
            "mtu": place.mtu,
        }

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a task that ends with the rail."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _open_device(self) -> Device:
        *others, last = _usable_ports(self.config)
        for port in others:
            try:
                return Device(self.config, port, self.manager.review)
            except RailDown:
                continue  # the address or interface in the config may be another port's
        return Device(self.config, last, self.manager.review)
