"""What the rails on the datagram layer share."""

from __future__ import annotations

import asyncio

from fabric_core.datagram.hub import Hub
from fabric_core.datagram.wire import Route
from fabricd.rails.base import Call


async def dial(hub: Hub, route: Route, call: Call) -> None:
    """Shake hands over `route`. Raises `OSError` with the reason if that fails."""
    outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def done(reason: str) -> None:
        if not outcome.cancelled():
            outcome.set_result(reason)

    attempt = hub.dial(route, call.greeting, done, call.needed)
    try:
        if reason := await outcome:
            raise OSError(reason)
    finally:
        attempt.cancel()
