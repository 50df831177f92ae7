"""64 daemons in namespaces, all to all: the time to connect, memory per peer, and idle CPU."""

import os
import signal
import time

from benchmarks.kit.daemons import cpu_seconds, need_neighbours, private_memory
from benchmarks.kit.report import Report
from benchmarks.kit.testbed import testbed
from harness.daemons import until
from harness.namespaces import links_of

NODES = 64
IDLE_SECONDS = 8.0


def run(report: Report) -> None:
    with testbed() as bed:
        need_neighbours(2 * NODES**2)
        names = [f"n{number:02}" for number in range(NODES)]
        rail = bed.add_rail(*names)
        rail.down()  # so that starting 64 interpreters is no part of the time to connect
        peers = {name: [address] for name, address in rail.addresses.items()}
        daemons = [
            bed.daemon(name, [{"name": "r0", "interface": "r0"}], peers, encryption="off") for name in names
        ]
        for daemon in daemons:
            daemon.start()
            os.kill(daemon.pid, signal.SIGSTOP)
        alone = private_memory(daemons)
        rail.heal()

        start = time.monotonic()
        for daemon in daemons:
            os.kill(daemon.pid, signal.SIGCONT)
        for daemon in daemons:
            until(lambda daemon=daemon: len(links_of(daemon, state="up")) == NODES - 1, timeout=60)
        report.figure(
            f"connecting {NODES * (NODES - 1) // 2} pairs, on this machine's cores",
            time.monotonic() - start,
            "s",
        )

        time.sleep(2)
        before = cpu_seconds(daemons)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(daemons) - before) / IDLE_SECONDS
        report.figure(f"an idle daemon with {NODES - 1} peers", 100 * idle, "% CPU", at_most=1)
        report.figure("private memory with no link", alone / (1 << 20), "MiB")
        report.figure("memory for each peer", (private_memory(daemons) - alone) / (NODES - 1) / 1024, "KiB")
