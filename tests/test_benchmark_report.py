import pytest

from benchmarks import instructions
from benchmarks.kit.report import Report, UnknownPart, speed


def test_goal_bounds_the_ratio_when_there_is_a_peer(capsys):
    report = Report()
    report.figure("latency", 15, "µs", peer=("Open MPI", 10), at_most=1.6)
    report.figure("rate", 4, "M/s", peer=("Open MPI", 1), at_least=5)
    assert [(each["ratio"], each["met"]) for each in report.as_json()["figures"]] == [(1.5, True), (4, False)]
    assert "4.00x Open MPI (1)  goal: at least 5x  MISSED" in capsys.readouterr().out


def test_only_narrows_the_groups_that_it_names_and_refuses_an_unknown_part():
    groups = ["encrypted", "plain"], ["lammps", "hpcc"]
    assert Report(only=["hpcc"]).choose(*groups) == [["encrypted", "plain"], ["hpcc"]]
    with pytest.raises(UnknownPart, match=r"'hpl'.*encrypted, plain, lammps, hpcc"):
        Report(only=["plain", "hpl"]).choose(*groups)


def test_goal_bounds_the_figure_when_there_is_no_peer():
    report = Report()
    report.figure("stall", 0.7, "s", at_most=0.5)
    report.figure("pause", 0.7, "s", at_most=1)
    report.figure("memory", 3, "MiB")
    assert [figure.met for figure in report.figures] == [False, True, None]


def test_goal_is_judged_against_the_fastest_peer_round_by_round(capsys):
    report = Report()
    peers = {"slow": [8, 8, 8], "fast": [2, 8, 3]}
    report.compare("rate", speed("M/s", 24), [1, 2, 3], peers, at_least=2.5)
    (figure,) = report.figures
    assert (figure.value, figure.peer, figure.ratio, figure.met) == (12, "fast", 2, False)
    assert "2.00x [1.00 to 4.00] fast (8)  slow (3)" in capsys.readouterr().out


def test_instructions_are_counted_once_and_where_they_ran():
    profile = """events: Ir
ob=/lib/libpython3.11.so
fn=call
0 10
cob=/site/core.so
cfn=send
calls=1 0
0 700
0 5
ob=/site/core.so
fn=send
12 700
totals: 715
"""
    counts = instructions.by_object(profile)
    assert counts == {"/lib/libpython3.11.so": 15, "/site/core.so": 700}
    assert [instructions.is_cpython(name) for name in (*counts, "/lib/libc.so.6")] == [True, False, False]
