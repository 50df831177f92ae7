"""Asks a node and its peers about the user's endpoints."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import msgspec

from fabric_core.waits import NodeReport
from fabricctl.common import Failure, NoDaemon, ask

AT_ONCE: Final = 64


def nodes_in(status: dict[str, Any]) -> list[str]:
    """The node itself, and the peers that should be able to answer."""
    return [status["node"], *(peer["node"] for peer in status["peers"] if peer["links"] or peer["listed"])]


def look(socket: str | None, nodes: list[str], silent: dict[str, str]) -> list[NodeReport]:
    """The reports of the nodes that answer. The others are added to `silent`."""

    def fetch(node: str) -> NodeReport | None:
        try:
            report = zlib.decompress(ask("why", socket, node=node, timeout=30.0)["report"])
        except NoDaemon:
            raise
        except Failure as failure:
            silent[node] = failure.message
            return None
        return msgspec.msgpack.decode(report, type=NodeReport)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return [report for report in pool.map(fetch, nodes) if report is not None]
