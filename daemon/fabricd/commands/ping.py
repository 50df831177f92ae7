"""`ping`: one round trip on each link to a peer."""

import asyncio
from typing import Annotated

import msgspec

from fabric_core.control import Body
from fabric_core.node.node import Node
from fabric_core.trunk.link import Link
from fabric_core.wire.frames import Owner, new_frame
from fabric_core.wire.handshake import Name
from fabric_core.wire.header import PING
from fabricd.commands.rpc import wait_until_joined
from fabricd.errors import Refusal


class _Request(msgspec.Struct):
    node: Name
    patience: Annotated[float, msgspec.Meta(gt=0, le=60)]


class _Probe(Owner):
    """Sends a PING and owns the frame, so that `freed` is called at its ack however busy the link is."""

    def __init__(self, link: Link, now: int) -> None:
        super().__init__()
        self.link = link
        self.rtt: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._sent_at = now
        frame = new_frame(PING, 0, 0)
        self.lend(frame)
        link.send(frame, now)
        link.request_flush()

    def freed(self) -> None:
        if not self.link.failure:
            self.rtt.set_result(self.link.answered_at - self._sent_at)


async def ping(node: Node, caller: object, request: Body) -> Body:
    asked = msgspec.convert(request, _Request)
    if asked.node == node.name:
        raise Refusal(f'"{asked.node}" is this node, and it has no link to itself')
    await wait_until_joined(node, asked.node, asked.patience)
    probes = [_Probe(link, node.progress.now()) for link in node.peers[asked.node].trunk.links[:]]
    if probes:
        await asyncio.wait([probe.rtt for probe in probes], timeout=asked.patience)
    return {"links": [_describe(probe) for probe in probes]}


def _describe(probe: _Probe) -> Body:
    link, rtt = probe.link, probe.rtt.result() if probe.rtt.done() else None
    return {"rail": link.rail, "kind": link.kind, "index": link.index, "rtt_us": rtt}
