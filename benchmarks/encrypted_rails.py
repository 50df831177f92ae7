"""The goals of `unequal_rails` and `link_cut`, on encrypted links."""

from benchmarks import link_cut, unequal_rails
from benchmarks.kit.report import Report


def run(report: Report) -> None:
    unequal_rails.shares(report, "encrypted, ", "required")
    link_cut.trunk_stalls(report, "encrypted, ", "required")
