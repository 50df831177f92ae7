"""`status`: the node, its rails and peers, and the endpoints that the caller may see."""

import os
from typing import Final

from fabric_core.control import Body
from fabric_core.release import VERSION
from fabricd import pump
from fabricd.clients import Clients
from fabricd.lending import Lending
from fabricd.network import Network
from fabricd.server import Caller

SCHEMA: Final = 1


class Status:
    def __init__(self, network: Network, clients: Clients, lending: Lending, restarts: int) -> None:
        self._network = network
        self._clients = clients
        self._lending = lending
        self._restarts = restarts

    def describe(self) -> Body:
        """The part that any user may see."""
        return {
            "schema": SCHEMA,
            "node": self._network.node.name,
            "pid": os.getpid(),
            "version": VERSION,
            "compiled": not pump.__file__.endswith(".py"),
            "restarts": self._restarts,
            "direct": self._network.node.direct.report() | self._network.node.links.report(),
            "short_of_memory": self._network.node.short_of_memory(),
            **self._network.report(),
        }

    async def status(self, caller: Caller, request: Body) -> Body:
        await self._lending.catch_up()
        return self.describe() | {"endpoints": self._clients.report(caller)}
