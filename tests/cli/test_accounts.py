"""How `fabricctl jobs` puts the nodes' parts of jobs together."""

import time

import msgspec
import pytest

from fabric_core.jobs import JobPart, JobsReport, Traffic
from fabricctl import accounts
from fabricctl.hangs.survey import Answer


@pytest.fixture
def tally(monkeypatch):
    """Of nodes whose parts are given by their times before now. `skew` is how far b's clock is ahead."""

    def tally(skew=0.0, **nodes):
        now, answers = time.time(), []
        for node, stays in nodes.items():
            clock = now + skew * (node == "b")
            parts = [
                JobPart("ocean", 7, clock - began, ended and clock - ended, ids, traffic=Traffic(1, 1, 1))
                for began, ended, *ids in stays
            ]
            answers.append(
                Answer(node, now - 0.01, now + 0.01, msgspec.msgpack.encode(JobsReport(node, clock, parts)))
            )
        monkeypatch.setattr(accounts, "ask_nodes", lambda *_, **__: answers)
        found = accounts.Tally(None, list(nodes), {}, 0.0).accounts()
        return [("".join(sorted(each.nodes)), each.traffic.messages, each.is_running) for each in found]

    return tally


@pytest.mark.parametrize("skew", [0, 3600, -3600])
def test_runs_of_one_name_in_quick_succession_stay_apart_whatever_the_clocks_say(tally, skew):
    runs = tally(skew, a=[(9.0, 8.9), (8.8, 8.7)], b=[(8.99, 8.88), (8.79, 8.69)])
    assert runs == [("ab", 2, False)] * 2


def test_a_job_runs_for_as_long_as_any_of_its_nodes_has_a_rank(tally):
    assert tally(a=[(60, None)], b=[(59, 50), (40, 30)]) == [("ab", 3, True)]


def test_jobs_of_one_name_at_one_time_are_told_apart_by_their_schedulers_ids(tally):
    runs = tally(a=[(9, None, "41")], b=[(8, None, "42")], c=[(7, None, "41")])
    assert runs == [("ac", 2, True), ("b", 1, True)]
