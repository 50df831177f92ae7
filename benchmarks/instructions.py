"""Instructions in a client's hop, a blocking receive and a send of 8 bytes, without CPython's own."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

import nodefabric.sync
from benchmarks import PROGRAMS
from benchmarks.kit import pairs
from benchmarks.kit.report import Report, Unavailable

CALLS = {"recv_into()": b"i", "recv()": b"r"}
NOTHING, MARK = b".", b"m"
SHORT, LONG = 50, 250  # hops in a run
ROUNDS = 3
# A call of getppid() ends one profile and begins the next.
CALLGRIND = "valgrind -q --tool=callgrind --dump-before=getppid --compress-strings=no --compress-pos=no"


def by_object(profile: str) -> Counter[str]:
    """The instructions executed in each object file, by all threads."""
    counts: Counter[str] = Counter()
    current, lines = "", iter(profile.splitlines())
    for line in lines:
        if line.startswith("ob="):
            current = line.removeprefix("ob=")
        elif line.startswith("calls="):
            next(lines)  # the cost of the call, which is counted where it was spent
        elif line[:1].isdigit():
            counts[current] += int(line.split()[1])
    return counts


def is_cpython(object_file: str) -> bool:
    path = Path(object_file)
    return (
        path == Path(sys.executable).resolve()
        or path.name.startswith("libpython")
        or path.parent == Path(sysconfig.get_config_var("DESTSHARED"))
    )


def profiles(runs: list[tuple[bytes, int]]) -> list[Counter[str]]:
    """Of each run of (order, hops). All are padded to as many orders, so that the orders' cost cancels."""
    with (
        tempfile.TemporaryDirectory() as folder,
        pairs.nodes("a", "b", direct_links=0) as (a, b),  # the hop is the one through the daemons
        nodefabric.sync.open(socket=a.socket) as peer,
    ):
        command = [*CALLGRIND.split(), f"--callgrind-out-file={folder}/profile", sys.executable]
        command += [str(PROGRAMS / "hops.py"), b.socket, "hops", peer.address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as client:

            def order(byte: bytes) -> None:
                client.stdin.write(byte)
                if client.stdout.read(1) != byte:
                    raise RuntimeError(f"{command} ended early")

            order(MARK)
            for call, hops in runs:
                for _ in range(hops):
                    peer.send("b/hops", bytes(8))
                    peer.flush()  # the message is there before the client looks, so that it never spins
                    order(call)
                    peer.recv()
                for _ in range(LONG - hops):
                    order(NOTHING)
                order(MARK)
        files = sorted(Path(folder).glob("profile.*"), key=lambda file: int(file.suffix[1:]))
        return [by_object(file.read_text()) for file in files[-len(runs) :]]


def run(report: Report) -> None:
    if not shutil.which("valgrind"):
        raise Unavailable("it needs valgrind")
    runs = [(call, hops) for call in CALLS.values() for hops in (SHORT, *(SHORT, LONG) * ROUNDS)]
    taken = iter(profiles(runs))
    for what in CALLS:
        next(taken)  # it warmed the client up
        ours, cpython = [], []
        for _ in range(ROUNDS):
            short, long = next(taken), next(taken)
            hop = {name: (long[name] - short[name]) / (LONG - SHORT) for name in long | short}
            cpython.append(sum(count for name, count in hop.items() if is_cpython(name)))
            ours.append(sum(hop.values()) - cpython[-1])
        report.figure(f"instructions in {what} and send()", ours, "", at_most=1200)
        report.figure("CPython's own, besides", cpython, "")
