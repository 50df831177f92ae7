"""What Dask asks of an address scheme."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed.comm.core import Comm, Connector, Listener
from distributed.comm.registry import Backend

from nodefabric.dask._addresses import split
from nodefabric.dask._connector import FabricConnector
from nodefabric.dask._listener import FabricListener
from nodefabric.dask._shared import shared_endpoint


class FabricBackend(Backend):
    """The scheme `fabric://NODE:PORT`."""

    def get_connector(self) -> Connector:
        return FabricConnector()

    def get_listener(
        self, loc: str, handle_comm: Callable[[Comm], Any], deserialize: bool, **connection_args: Any
    ) -> Listener:
        return FabricListener(loc, handle_comm, deserialize, **connection_args)

    def get_address_host(self, loc: str) -> str:
        return split(loc)[0]

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        return split(loc)

    def resolve_address(self, loc: str) -> str:
        host, port = split(loc)
        return f"{shared_endpoint().locate(host)}:{port}"

    def get_local_address_for(self, loc: str) -> str:
        return shared_endpoint().node
