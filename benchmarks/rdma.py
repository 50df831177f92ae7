"""UD and RC links beside ib_send_lat and ib_read_bw, in the guest or on the cards in $NODEFABRIC_RDMA.

The guest emulates its processors and its NICs, so figures from it tell nothing about hardware.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import ROOT
from benchmarks.kit.pairs import LATENCY, Work, fabric
from benchmarks.kit.report import Report, Unavailable
from harness.rdma import SIDES, Site, await_links, counting, rails, share, until, verbs_rails

BULK = Work(1 << 20, 4)
Row = tuple[str, float, str, tuple[str, float]]


def perftest(program: str, gids: list[int], *options: str) -> list[float]:
    """The row of results that a perftest program prints."""
    with socket.create_server(("127.0.0.1", 0)) as trial:
        port = trial.getsockname()[1]
    server, client = (
        [program, "-F", "-p", str(port), "-d", devices[0], "-x", str(gid), *options]
        for devices, gid in zip(SIDES, gids, strict=True)
    )
    with subprocess.Popen(server, stdout=subprocess.DEVNULL) as process:
        try:
            until(lambda: any(c.status == "LISTEN" for c in psutil.Process(process.pid).net_connections()))
            output = subprocess.check_output([*client, "127.0.0.1"], text=True)
        finally:
            process.kill()
    row = next(line for line in output.splitlines() if line.strip()[:1].isdigit())
    return [float(field) for field in row.split()]


def measure(kind: str, folder: Path) -> Iterator[Row]:
    with Site(folder) as site:
        sides = zip("ab", (verbs_rails(side, [kind], 1) for side in (0, 1)), "ba", strict=True)
        a, b = site.start(*(site.add(name, its, [peer], spin_us=50) for name, its, peer in sides))
        with fabric(a, b, "alloc") as bulk:
            await_links(a, b, **{f"{kind}0": "up"})
            with counting(a, b) as carried:
                bandwidth = bulk.time(BULK, 1.5)
        with fabric(a, b) as small:
            latency = small.time(LATENCY, 1)
        if share(carried, kind) < 0.9:
            raise RuntimeError(f"other links than {kind} carried the messages: {carried}")
        gids = [rails(daemon)[f"{kind}0"]["gid_index"] for daemon in (a, b)]
    typical = perftest("ib_send_lat", gids, "-c", kind.upper(), "-s", "8", "-n", "500")[4]
    yield f"{kind}: 8-byte latency", latency * 1e6, "µs", ("ib_send_lat", typical)
    gigabits = perftest("ib_read_bw", gids, "-s", str(BULK.size), "-n", "30", "-t", "4", "--report_gbits")[3]
    yield (
        f"{kind}: 1 MiB bandwidth from alloc()",
        BULK.size / bandwidth / 1e6,
        "MB/s",
        ("ib_read_bw", gigabits * 125),
    )


def measure_both() -> Iterator[Row]:
    for kind in ("ud", "rc"):
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(kind, Path(folder))


def run(report: Report) -> None:
    on_cards = bool(os.environ.get("NODEFABRIC_RDMA"))
    if not shutil.which("ib_send_lat") or not (on_cards or shutil.which("qemu-system-x86_64")):
        raise Unavailable("it needs perftest, and either a card or the packages listed in tools/guest-run")
    if on_cards:
        rows = list(measure_both())
    else:
        command = ["env", "GUEST_CPUS=2", "tools/guest-run", sys.executable, "-m", __name__]  # both ends poll
        rows = json.loads(subprocess.check_output(command, cwd=ROOT))
    for what, value, unit, (name, theirs) in rows:
        report.figure(what if on_cards else f"{what}, emulated", value, unit, peer=(name, theirs))


if __name__ == "__main__":
    print(json.dumps(list(measure_both())))
