"""What the blocking and the asyncio endpoint of a rank have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nodefabric._collectives.calls import Calls
from nodefabric._endpoint.attachment import Attachment

# A compiled class cannot have two compiled bases, so `Member` is a plain mixin at run time. Only the type
# checker sees `BaseEndpoint` as its base.
if TYPE_CHECKING:
    from nodefabric._endpoint.base import BaseEndpoint
else:
    BaseEndpoint = object


class Member(BaseEndpoint):
    """An endpoint that knows its job. It takes a rank wherever it takes an address."""

    def __init__(self, attachment: Attachment, rank: int, addresses: list[str]) -> None:
        super().__init__(attachment)
        self.rank = rank
        self.size = len(addresses)
        self.addresses = addresses
        self._core.enrol(addresses)
        self._calls = Calls(self._core, self._core.ranks, rank)
