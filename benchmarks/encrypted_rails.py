"""The goals of `unequal_rails` and `link_cut`, on encrypted links."""

from benchmarks import link_cut, unequal_rails
from benchmarks.kit.report import Report
from benchmarks.kit.testbed import testbed


def run(report: Report) -> None:
    unequal_rails.shares(report, "encrypted, ", "required")
    for kind, hows in link_cut.WAYS.items():
        with testbed() as bed:
            a, b = bed.start(
                "a", "b", rails=link_cut.RAILS, mbit=link_cut.SPEED, kind=kind, encryption="required"
            )
            for how in hows:
                stall = link_cut.longest_stall(bed, a, b, how)
                report.figure(f"encrypted, longest stall, each {kind} rail {how}", stall, "s", at_most=0.5)
