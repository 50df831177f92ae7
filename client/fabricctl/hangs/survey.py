"""Asks a node and its peers about the user's endpoints."""

import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, NamedTuple

import msgspec

from fabric_core.waits import NodeReport
from fabricctl.common import Failure, NoDaemon, ask

AT_ONCE: Final = 64


class Answer(NamedTuple):
    node: str
    asked: float  # the report was made between `asked` and `heard`
    heard: float
    report: bytes


def nodes_in(status: dict[str, Any]) -> list[str]:
    """The node itself, and the peers that should be able to answer."""
    return [status["node"], *(peer["node"] for peer in status["peers"] if peer["links"] or peer["listed"])]


def ask_nodes(socket: str | None, nodes: list[str], silent: dict[str, str], **question: Any) -> list[Answer]:
    """The answers of the nodes that give one. The others are added to `silent`."""

    def fetch(node: str) -> Answer | None:
        asked = time.time()
        try:
            report = ask("why", socket, node=node, timeout=30.0, **question)["report"]
        except NoDaemon:
            raise
        except Failure as failure:
            silent[node] = failure.message
            return None
        return Answer(node, asked, time.time(), zlib.decompress(report))

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return [answer for answer in pool.map(fetch, nodes) if answer is not None]


def look(socket: str | None, nodes: list[str], silent: dict[str, str]) -> list[NodeReport]:
    """What the endpoints of the nodes that answer are waiting for."""
    return [msgspec.msgpack.decode(each.report, type=NodeReport) for each in ask_nodes(socket, nodes, silent)]
