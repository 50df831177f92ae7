"""`fabricctl rail drain` and `resume`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from fabric_core.control import Body
from fabric_core.wire.handshake import Name
from fabricd.server import Caller

if TYPE_CHECKING:
    from fabricd.daemon import Daemon


def install(daemon: Daemon) -> None:
    async def drain(caller: Caller, request: Body) -> Body:
        rail = msgspec.convert(request["rail"], Name)
        daemon.network.drain(rail, msgspec.convert(request["on"], bool))
        # A drained link is still used when it is the last, so pulling its cable would cut these peers off.
        dependent = []
        report = daemon.network.report()
        for peer in report["peers"]:
            usable = [link for link in peer["links"] if link["state"] != "down"]
            if any(link["rail"] == rail for link in usable) and all(link["drained"] for link in usable):
                dependent.append(peer["node"])
        down = {each["name"]: each["reason"] for each in report["rails"] if each["state"] == "down"}
        return {
            "rail": rail,
            "drained": rail in daemon.network.drained,
            "dependent_peers": dependent,
            "failure": down.get(rail),
        }

    daemon.server.command("drain", drain, privileged=True)
