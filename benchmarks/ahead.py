"""A sender far ahead of its receiver: how long the receiver takes to catch up, on each route."""

import multiprocessing
import os
import re
import time
from multiprocessing.synchronize import Event
from pathlib import Path

import nodefabric.sync
from benchmarks.kit import pairs
from benchmarks.kit.report import KIB, MIB, Report, size_text
from benchmarks.kit.testbed import cores
from harness.daemons import Daemon

COUNT = 700_000
WARM_UP = 2000  # round trips, after which a pair has its direct ring or link


def send_all(core: int, socket: str, address: str, size: int, started: Event) -> None:
    os.sched_setaffinity(0, {core})
    data = bytes(size)
    with nodefabric.sync.open(socket=socket) as sender:
        for _ in range(WARM_UP):
            sender.send(address, b"")
            sender.recv()
        sends = [sender.isend(address, data, tag=tag) for tag in range(COUNT)]
        started.set()
        sender.wait_all(sends)


def peak(*daemons: Daemon) -> int:
    """The most memory that each has had, in all."""
    states = [Path(f"/proc/{pid}/status").read_text() for pid in {daemon.pid for daemon in daemons}]
    return KIB * sum(int(re.findall(r"VmHWM:\s*(\d+)", state)[0]) for state in states)


def catch_up(report: Report, route: str, a: Daemon, b: Daemon, size: int) -> None:
    """The receiver takes its first message once every send has started."""
    spawn = multiprocessing.get_context("spawn")
    started = spawn.Event()
    with nodefabric.sync.open(socket=b.socket) as receiver:
        sender = spawn.Process(target=send_all, args=(cores()[0], a.socket, receiver.address, size, started))
        sender.start()
        for _ in range(WARM_UP):
            receiver.send(receiver.recv().source, b"")
        before = peak(a, b)
        started.wait()
        began = time.perf_counter()
        for tag in range(COUNT):
            assert receiver.recv().tag == tag
        seconds = time.perf_counter() - began
    sender.join()
    what = f"{COUNT:,} isends of {size_text(size)}, {route}"
    report.figure(f"{what}: received in", seconds, "s")
    report.figure(f"{what}: daemons grow by", (peak(a, b) - before) / MIB, "MiB")


def run(report: Report) -> None:
    for size in 8, KIB:
        with pairs.nodes("a", "b", direct_links=0) as (a, b):
            catch_up(report, "through the daemons", a, b, size)
        with pairs.nodes("a", "b") as (a, b):
            catch_up(report, "with a direct link", a, b, size)
        with pairs.nodes("a", "b") as (a, b):
            catch_up(report, "with a direct ring", a, a, size)
