"""The cost of one match, with 20,000 and with 200,000 messages or receives queued."""

import random
import statistics
import time

import nodefabric.sync
from benchmarks.kit import pairs
from benchmarks.kit.report import Report
from nodefabric.sync import Endpoint

SHORT, LONG = 20_000, 200_000
MATCHES = 5000


def unexpected_messages(sender: Endpoint, receiver: Endpoint, queued: int, tags: list[int]) -> float:
    for tag in range(queued):
        sender.send(receiver.address, b"", tag=tag)
    receiver.probe(tag=queued - 1)
    began = time.perf_counter()
    for tag in tags:
        receiver.recv(source=sender.address, tag=tag)
    return time.perf_counter() - began


def posted_receives(sender: Endpoint, receiver: Endpoint, queued: int, tags: list[int]) -> float:
    requests = [receiver.irecv(source=sender.address, tag=tag) for tag in range(queued)]
    sender.send(receiver.address, b"", tag=queued)
    receiver.recv(tag=queued)
    began = time.perf_counter()
    for tag in tags:
        sender.send(receiver.address, b"", tag=tag)
    requests[tags[-1]].wait()
    return time.perf_counter() - began


def run(report: Report) -> None:
    choose = random.Random(0).sample
    with pairs.nodes("a", "b") as (a, b):
        for trial in (unexpected_messages, posted_receives):
            costs: dict[int, list[float]] = {SHORT: [], LONG: []}
            for queued in [SHORT, LONG] * 3:
                with (
                    nodefabric.sync.open(socket=a.socket) as sender,
                    nodefabric.sync.open(socket=b.socket) as to,
                ):
                    costs[queued].append(
                        trial(sender, to, queued, choose(range(queued), MATCHES)) / MATCHES * 1e6
                    )
            short, long = (statistics.median(costs[queued]) for queued in (SHORT, LONG))
            what = f"a match among {LONG:,} {trial.__name__.replace('_', ' ')}"
            report.figure(what, long, "µs", peer=(f"among {SHORT:,}", short), at_most=2)
