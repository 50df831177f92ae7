"""`why`: collects the waits of a node's endpoints, or its jobs, from this node or from a peer."""

from __future__ import annotations

import asyncio
import contextlib
import random
import zlib
from typing import Final

import msgspec
import psutil

from fabric_core.control import Body
from fabric_core.limits import KIB
from fabric_core.node.mailbox import Mailbox
from fabric_core.waits import EndpointReport, NodeReport, WaitReport
from fabricd.clients import Clients
from fabricd.commands.rpc import Rpc
from fabricd.errors import Refusal
from fabricd.network import Network
from fabricd.notes import Notes
from fabricd.server import Caller

CLIENT_TIMEOUT: Final = 1.5  # seconds
PEER_TIMEOUT: Final = 2.0
KEEP: Final = 20.0  # how long a report waits for a peer to fetch it
PAGE: Final = 48 * KIB


class _Question(msgspec.Struct):
    number: int
    uid: int
    start: int
    history: float | None = None  # if set, asks for the jobs that run or ended this recently


class _Page(msgspec.Struct):
    size: int  # of the whole compressed report; 0 while it is being collected
    data: bytes = b""


class Why:
    def __init__(self, notes: Notes, clients: Clients, network: Network) -> None:
        self._node = notes.node
        self._clients = clients
        self._network = network
        self._rpc = Rpc(notes, "why", (_Question, _Page), self._page)
        self._reports: dict[tuple[str, int], asyncio.Task[bytes]] = {}
        self._asked: dict[Caller, asyncio.Future[WaitReport]] = {}

    async def why(self, caller: Caller, request: Body) -> Body:
        node = msgspec.convert(request["node"], str)
        history = msgspec.convert(request.get("history"), float | None)
        question = _Question(random.getrandbits(63), caller.uid, 0, history)
        if node == self._node.name:
            return {"report": await self._answer(question)}
        peer = self._node.peers.get(node)
        if peer is None or not peer.joined:
            raise Refusal((peer and peer.failure) or "it is not connected")
        report = b""
        while (page := await self._rpc.ask(node, question, PEER_TIMEOUT)) is not None:
            report += page.data
            question.start = len(report)
            if not page.size:
                await asyncio.sleep(0.02)
            elif len(report) >= page.size:
                return {"report": report}
        raise Refusal(f"its daemon gave no answer in {PEER_TIMEOUT:g} s")

    def _page(self, peer: str, question: _Question) -> _Page:
        key = peer, question.number
        if key not in self._reports:
            self._reports[key] = asyncio.create_task(self._answer(question))
            asyncio.get_running_loop().call_later(KEEP, self._reports.pop, key)
        if not self._reports[key].done():
            return _Page(0)
        report = self._reports[key].result()
        return _Page(len(report), report[question.start : question.start + PAGE])

    async def _answer(self, question: _Question) -> bytes:
        if question.history is None:
            report: msgspec.Struct = await self._collect(question.uid)
        else:
            report = self._clients.ledger.report(question.uid, question.history)
        return zlib.compress(msgspec.msgpack.encode(report), 1)

    async def _collect(self, uid: int) -> NodeReport:
        self._clients.collect_receipts()
        clients = [client for client in self._clients.by_caller.values() if uid in (0, client.caller.uid)]
        endpoints = await asyncio.gather(
            *(self._examine(client.caller, client.mailbox) for client in clients)
        )
        report = NodeReport(self._node.name, endpoints, {}, [])
        for peer in self._network.report()["peers"]:
            dead = [link for link in peer["links"] if link["state"] == "down" or link["suspect"]]
            if dead:
                reasons = [f"{link['rail']}: {link.get('reason', 'it has fallen silent')}" for link in dead]
                report.dead_links[peer["node"]] = reasons
            if not any(link["state"] == "up" and not link["suspect"] for link in peer["links"]):
                report.cut_off.append(peer["node"])
        return report

    async def _examine(self, caller: Caller, mailbox: Mailbox) -> EndpointReport:
        address = f"{self._node.name}/{mailbox.name}"
        report = EndpointReport(
            address, mailbox.uid, mailbox.pid, mailbox.posted(), self._node.unreceived(mailbox)
        )
        with contextlib.suppress(psutil.Error, ValueError):  # it may have ended, or be hidden from the daemon
            status = psutil.Process(mailbox.pid).status()
            report.stopped = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        if not report.stopped:
            report.answer = await self._ask(caller)
        return report

    async def _ask(self, caller: Caller) -> WaitReport | None:
        """Ask a client what it waits for.

        Only one question is outstanding at a time, because questions would fill the socket of a client that
        never reads.
        """
        if caller not in self._asked:
            self._asked = {held: answer for held, answer in self._asked.items() if held.socket.fileno() >= 0}
            self._asked[caller] = asyncio.get_running_loop().create_future()
            caller.tell({"question": "why"})
        answer = self._asked[caller]
        await asyncio.wait([answer], timeout=CLIENT_TIMEOUT)
        return answer.result() if answer.done() else None

    async def take_answer(self, caller: Caller, request: Body) -> None:
        answer = self._asked.pop(caller, None)
        if answer is not None:
            answer.set_result(msgspec.convert(request["testimony"], WaitReport))
