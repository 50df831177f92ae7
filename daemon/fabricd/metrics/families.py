"""The metrics. Anyone who reaches the port can read them, so by default none names a user."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any, Final

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fabric_core.control import Body
from fabricd.clients import Clients

Table = dict[str, tuple[str, Callable[[Any], float]]]  # a name that ends in _total is a counter

INFO: Final[Table] = {"info": ("The node and its release.", lambda _: 1)}
NODE: Final[Table] = {
    "restarts_total": ("Restarts in place since the process began.", itemgetter("restarts")),
    "network_problems": ("Faults in routes, MTUs or names.", lambda status: len(status["problems"])),
}
CLIENTS: Final[Table] = {
    "endpoints": ("Open endpoints.", lambda clients: len(clients.by_caller)),
    "evictions_total": ("Endpoints closed for a corrupt ring.", lambda clients: clients.evictions),
    "user_memory_limit_bytes": ("memory_per_user.", lambda clients: clients.node.settings.memory_per_user),
    "user_memory_max_bytes": (
        "What the user who holds most has of memory_per_user.",
        lambda clients: max(clients.node.footprints().values(), default=0),
    ),
}
MAILBOXES: Final[Table] = {
    "posted_receives": (
        "Receives that wait for a message.",
        lambda node: sum(m.posted() for m in node.endpoints()),
    ),
    "unexpected_messages": (
        "Messages that wait for a receive.",
        lambda node: sum(map(node.unexpected, node.endpoints())),
    ),
}
DIRECT: Final[Table] = {
    "direct_rings": ("Rings between two endpoints of this node.", itemgetter("rings")),
    "direct_messages_total": ("Short messages that they have carried.", itemgetter("messages")),
    "direct_bytes_total": ("The bytes of those messages.", itemgetter("bytes")),
    "direct_links": ("Sockets that endpoints of this node have been lent.", itemgetter("links")),
    "direct_link_messages_total": ("Short messages that were sent on them.", itemgetter("link_messages")),
    "direct_link_bytes_total": ("The bytes of those messages.", itemgetter("link_bytes")),
}
USER: Final[Table] = {
    "user_sent_bytes_total": ("The payload that the user has sent.", lambda user: user[0].tx_bytes),
    "user_received_bytes_total": ("The payload that the user has received.", lambda user: user[0].rx_bytes),
    "user_messages_total": ("The messages that the user has sent.", lambda user: user[0].messages),
    "user_jobs": ("The user's jobs that are running here.", itemgetter(1)),
}
RAIL: Final[Table] = {
    "rail_up": ("Whether the rail is open.", lambda rail: rail["state"] == "up"),
    "rail_drained": ("Whether the rail is drained.", lambda rail: rail["drained"]),
    "rail_strays_total": ("Callers that were turned away.", lambda rail: rail["strays"]),
    "rail_auth_failures_total": (
        "Handshakes, records and datagrams that failed authentication.",
        itemgetter("auth_failures"),
    ),
}
PEER: Final[Table] = {
    "peer_up": ("Whether any link to the peer is up.", lambda peer: peer["state"] != "down"),
    "peer_listed": ("Whether the peer is under [peers].", lambda peer: peer["listed"]),
    "peer_resent_frames_total": ("Frames sent again because a link let them down.", itemgetter("resent")),
    "peer_repeated_frames_total": ("Frames that had already come by another link.", itemgetter("repeats")),
    "peer_stray_frames_total": ("Frames that made no sense, and were dropped.", itemgetter("strays")),
}
LINK: Final[Table] = {
    "link_up": ("Whether the link is up or idle.", lambda link: link["state"] != "down"),
    "link_drained": ("Whether either end has drained its rail.", lambda link: link["drained"]),
    "link_encrypted": ("Whether the link is up and encrypted.", lambda link: link["encrypted"]),
    "link_sent_bytes_total": ("Bytes sent, with headers.", lambda link: link["tx_bytes"]),
    "link_received_bytes_total": ("Bytes received, with headers.", lambda link: link["rx_bytes"]),
    "link_losses_total": ("Times that the link has failed.", lambda link: link["losses"]),
    "link_rtt_seconds": ("The measured round trip.", lambda link: link["rtt_us"] / 1e6),
}


def _families(table: Table, labels: list[str], subjects: Iterable[tuple[list[str], Any]]) -> Iterator[Metric]:
    subjects = list(subjects)
    for name, (meaning, read) in table.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"fabricd_{name}", meaning, labels=labels)
        for values, subject in subjects:
            family.add_metric(values, float(read(subject)))
        yield family


class _Reading(Collector):
    def __init__(self, status: Body, clients: Clients) -> None:
        self._status = status
        self._clients = clients

    def collect(self) -> Iterator[Metric]:
        status, clients = self._status, self._clients
        clients.collect_receipts()
        about = [status["node"], status["version"], str(status["compiled"]).lower()]
        yield from _families(INFO, ["node", "version", "compiled"], [(about, None)])
        yield from _families(NODE, [], [([], status)])
        yield from _families(CLIENTS, [], [([], clients)])
        yield from _families(MAILBOXES, [], [([], clients.node)])
        yield from _families(DIRECT, [], [([], status["direct"])])
        if clients.config.metrics_by_user:
            users, jobs = clients.ledger.by_user(), clients.ledger.jobs_by_user()
            yield from _families(USER, ["uid"], (([str(uid)], (users[uid], jobs[uid])) for uid in users))
        yield from _families(RAIL, ["rail", "kind"], (([r["name"], r["kind"]], r) for r in status["rails"]))
        yield from _families(PEER, ["peer"], (([peer["node"]], peer) for peer in status["peers"]))
        links = (
            ([peer["node"], link["rail"], link["peer_rail"], str(link["index"])], link)
            for peer in status["peers"]
            for link in peer["links"]
        )
        yield from _families(LINK, ["peer", "rail", "peer_rail", "index"], links)


def render(status: Body, clients: Clients) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Reading(status, clients))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
