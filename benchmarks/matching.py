"""The cost of one match, with 20,000 and with 200,000 messages, receives or sends queued."""

import contextlib
import multiprocessing
import os
import random
import time
from collections.abc import Iterator
from functools import partial

import nodefabric.sync
from benchmarks.kit import pairs
from benchmarks.kit.report import KIB, MICROSECONDS, Report
from benchmarks.kit.testbed import cores
from benchmarks.kit.turns import take_turns
from harness.daemons import Daemon
from nodefabric.sync import Endpoint

SHORT, LONG = 20_000, 200_000
MATCHES = 5000
WINDOW = 250  # receives posted at once, so that the round trips of pending sends do not hide their matching


@contextlib.contextmanager
def endpoints(a: Daemon, b: Daemon) -> Iterator[tuple[Endpoint, Endpoint]]:
    with nodefabric.sync.open(socket=a.socket) as sender, nodefabric.sync.open(socket=b.socket) as receiver:
        yield sender, receiver


def unexpected_messages(a: Daemon, b: Daemon, queued: int) -> float:
    tags = random.sample(range(queued), MATCHES)
    with endpoints(a, b) as (sender, receiver):
        for tag in range(queued):
            sender.send(receiver.address, b"", tag=tag)
        receiver.probe(tag=queued - 1)
        began = time.perf_counter()
        for tag in tags:
            receiver.recv(source=sender.address, tag=tag)
        return (time.perf_counter() - began) / MATCHES


def posted_receives(a: Daemon, b: Daemon, queued: int) -> float:
    tags = random.sample(range(queued), MATCHES)
    with endpoints(a, b) as (sender, receiver):
        requests = [receiver.irecv(source=sender.address, tag=tag) for tag in range(queued)]
        sender.send(receiver.address, b"", tag=queued)
        receiver.recv(tag=queued)
        began = time.perf_counter()
        for tag in tags:
            sender.send(receiver.address, b"", tag=tag)
        requests[tags[-1]].wait()
        return (time.perf_counter() - began) / MATCHES


def send_all(core: int, socket: str, address: str, size: int, count: int) -> None:
    os.sched_setaffinity(0, {core})
    data = bytes(size)
    with nodefabric.sync.open(socket=socket) as sender, contextlib.suppress(nodefabric.PeerLost):
        sender.wait_all([sender.isend(address, data, tag=tag) for tag in range(count)])


def sends_in_reverse(size: int, most: int, a: Daemon, b: Daemon, queued: int) -> float:
    """Takes at most `most` of them, the newest first."""
    tags = range(queued)[::-1][:most]
    with nodefabric.sync.open(socket=b.socket) as receiver:
        arguments = (cores()[0], a.socket, receiver.address, size, queued)
        sender = multiprocessing.get_context("spawn").Process(target=send_all, args=arguments)
        sender.start()
        source = receiver.probe(tag=queued - 1, timeout=120).source
        began = time.perf_counter()
        for start in range(0, len(tags), WINDOW):
            receiver.wait_all([receiver.irecv(source, tag) for tag in tags[start : start + WINDOW]])
        seconds = time.perf_counter() - began
    sender.join()
    return seconds / len(tags)


TRIALS = {
    "unexpected messages": unexpected_messages,
    "posted receives": posted_receives,
    # All of these fit in the sender's budget. Of the next, those that are taken lie beyond it.
    "isends of 8 B, all in reverse": partial(sends_in_reverse, 8, LONG),
    "isends of 1 KiB, newest first": partial(sends_in_reverse, KIB, SHORT // 2),
}


def run(report: Report) -> None:
    with pairs.nodes("a", "b") as (a, b):
        for what, trial in TRIALS.items():
            times = take_turns(
                {queued: partial(trial, a, b, queued) for queued in (SHORT, LONG)}, 9, warm_up=0
            )
            peer = {f"among {SHORT:,}": times[SHORT]}
            report.compare(f"a match among {LONG:,} {what}", MICROSECONDS, times[LONG], peer, at_most=2)
