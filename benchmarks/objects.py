"""A NumPy array by `send_object` and `recv_object`, beside its bytes by `send` and `recv`."""

from functools import partial

from benchmarks.kit import pairs
from benchmarks.kit.pairs import Work
from benchmarks.kit.report import MIB, Report, size_text

GOALS = {Work(64 * MIB, 2): {"at_least": 0.9}, Work(MIB, 16): {}}


def run(report: Report) -> None:
    with pairs.nodes("a", "b") as (a, b):
        for where, far in (("two nodes", b), ("one node", a)):
            faces = {
                face: (partial(pairs.fabric, a, far, face), list(GOALS))
                for face in ("array-object", "array-bytes")
            }
            for work, times in pairs.race(faces, seconds=0.4).items():
                report.compare(
                    f"an array of {size_text(work.size)}, {where}",
                    work.unit,
                    times["array-object"],
                    {"its bytes": times["array-bytes"]},
                    **GOALS[work],
                )
