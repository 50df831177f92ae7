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
from fabricd.rails.verbs.queues import Poster

T = TypeVar("T")

shared_poster = functools.cache(Poster)


def describe_failure(completion: Any) -> str:
    status: str = library.load().cqe_status_to_str(completion.status)
    return status.lower()


def read_detail(detail: object, kind: type[T]) -> T:
    """Convert the `detail` of a peer's advert. Raises `OSError` if it is malformed."""
    try:
        return msgspec.convert(detail, kind)
    except msgspec.ValidationError as error:
        raise OSError(f"the peer's RDMA address is malformed: {error}") from error


class VerbsRail(Rail):
    """A rail on one port of an RDMA device. A fault of the port or of a shared queue reopens all of it."""

    kind: ClassVar[str]
    device: Device  # set while the rail is open

    def __init__(self, config: RailConfig, manager: ConnectionManager) -> None:
        super().__init__(config, manager)
        self.is_open = False
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    def find(cls, config: Config, known: Container[str]) -> list[RailConfig]:
        """List even the unusable ports, so that `status` shows them, except those that never had a cable."""
        present = ports.list_ports()
        if present and config.key_file is None:
            raise RailDown('RDMA is off: it reaches beyond loopback, which needs a "key_file"')
        named = {f"{port.device}.{port.number}-{cls.kind}": port for port in present}
        return [
            RailConfig(
                name=name, kind=cls.kind, priority=0, found=True, device=port.device, ib_port=port.number
            )
            for name, port in named.items()
            if port.state != "down" or name in known
        ]

    @abstractmethod
    def start(self) -> dict[str, int]:
        """Make the queues, and register their clean-up with `device.cleanup`.

        Returns detail for the advert.
        """

    def open(self) -> None:
        try:
            self._open()
        except RailDown as why:
            if self.config.found:
                raise RailDown(f"{why}. Or do without it, by listing the others as [[rail]]") from why
            raise

    def _open(self) -> None:
        self.device = device = self._open_device()
        source = device.source
        try:
            prefixes = {nic.ip.ip: nic.prefix for nic in list_nics()}
            with library.trying(f"make {self.kind.upper()} queues on {source.port}", "See `dmesg`"):
                queues = self.start()
        except RailDown:
            device.close()
            raise
        self.is_open = True
        nic = f"{source.port.device}.{source.port.number}"
        detail = device.address.detail() | queues
        self.advert = self.describe(str(source.gid.ip), 0, prefixes.get(source.gid.ip, 0), nic=nic, **detail)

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
        source = self.device.source
        return {
            "device": source.port.device,
            "ib_port": source.port.number,
            "gid": str(source.gid.ip),
            "gid_index": source.gid.table_index,
            "lid": source.lid,
            "pkey": source.pkey,
            "mtu": source.mtu,
        }

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a task that ends with the rail."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _open_device(self) -> Device:
        *others, last = ports.candidates(self.config, ports.list_ports())
        for port in others:
            try:
                return Device(self.config, port, self.manager.review)
            except RailDown:
                continue  # the address or interface in the config may be another port's
        return Device(self.config, last, self.manager.review)
