"""`fabricctl rail drain` and `resume`."""

import msgspec

from fabric_core.control import Body
from fabric_core.wire.handshake import Name
from fabricd.network import Network


async def drain(network: Network, caller: object, request: Body) -> Body:
    rail = msgspec.convert(request["rail"], Name)
    network.drain(rail, msgspec.convert(request["on"], bool))
    # Find the peers that have no other rail. They still use the drained one, and pulling its cable would cut
    # them off.
    dependent = []
    report = network.report()
    for peer in report["peers"]:
        usable = [link for link in peer["links"] if link["state"] != "down"]
        if any(link["rail"] == rail for link in usable) and all(link["drained"] for link in usable):
            dependent.append(peer["node"])
    down = {each["name"]: each["reason"] for each in report["rails"] if each["state"] == "down"}
    return {
        "rail": rail,
        "drained": rail in network.local.drained,
        "dependent_peers": dependent,
        "failure": down.get(rail),
    }
