"""The asyncio endpoint of a rank."""

from __future__ import annotations

from nodefabric._async import Endpoint
from nodefabric._attachment import Attachment


class JoinedEndpoint(Endpoint):
    """An endpoint that knows its job. It takes a rank wherever it takes an address."""

    def __init__(self, attachment: Attachment, rank: int, addresses: list[str]) -> None:
        super().__init__(attachment)
        self._adopt_ranks(addresses)
        self.rank = rank
        self.size = len(addresses)
        self.addresses = addresses
