"""PyTorch on the "fabric" backend beside gloo, on one unshaped link and on four shaped rails."""

from functools import partial

from benchmarks.kit import engines
from benchmarks.kit.report import MIB, MILLISECONDS, Report, size_text, speed
from benchmarks.kit.turns import take_turns

RAIL_MBIT = 200
OURS = {"backend": "fabric"}
GLOO = {"backend": "gloo"}  # on one NIC, as it comes


def one_link(report: Report) -> None:
    works = [("DDP step, 16 MiB of gradients", "train", {"width": 1024, "batch": 64, "steps": 8}, 1.0)]
    for size, count in ((4, 200), (MIB, 50), (32 * MIB, 4)):
        works.append((f"all_reduce of {size_text(size)}", "all_reduce", {"size": size, "count": count}, 1.1))
    with engines.two_nodes(rails=1) as bed, engines.ranks(bed) as jobs:
        for what, job, arguments, goal in works:
            run = partial(jobs.seconds, job, **arguments)
            times = take_turns({"ours": partial(run, **OURS), "gloo": partial(run, **GLOO)}, 5)
            report.compare(f"one link: {what}", MILLISECONDS, times.pop("ours"), times, at_most=goal)


def four_rails(report: Report) -> None:
    with engines.two_nodes(rails=4, mbit=RAIL_MBIT) as bed, engines.ranks(bed) as jobs:
        train = partial(jobs.seconds, "train", width=1024, batch=8, steps=2)
        on_every_nic = partial(train, **GLOO, nics=",".join(rail.name for rail in bed.rails))
        runs = {
            "ours": partial(train, **OURS),
            "gloo": partial(train, **GLOO),
            "gloo on every NIC": on_every_nic,
            # gloo gives each operation one NIC, so it needs a bucket for each to use them all.
            "gloo on every NIC, a bucket a layer": partial(on_every_nic, bucket_cap_mb=4),
        }
        times = take_turns(runs, 2, warm_up=0)  # each run takes two steps before it starts the clock
    ours, unit, what = times.pop("ours"), speed("steps/s", 1), f"4 rails of {RAIL_MBIT} Mbit/s: DDP"
    report.compare(f"{what}, gloo as it comes", unit, ours, {"gloo": times["gloo"]}, at_least=2.5)
    report.compare(f"{what}, gloo at its best", unit, ours, times, at_least=0.95)


def run(report: Report) -> None:
    one_link(report)
    four_rails(report)
