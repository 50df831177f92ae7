from benchmarks.kit.report import Report


def test_goal_bounds_the_ratio_when_there_is_a_peer(capsys):
    report = Report()
    report.figure("latency", 15, "µs", peer=("Open MPI", 10), at_most=1.6)
    report.figure("rate", 4, "M/s", peer=("Open MPI", 1), at_least=5)
    assert [(each["ratio"], each["met"]) for each in report.as_json()["figures"]] == [(1.5, True), (4, False)]
    assert "4.00x Open MPI (1)  goal: at least 5x  MISSED" in capsys.readouterr().out


def test_goal_bounds_the_figure_when_there_is_no_peer():
    report = Report()
    report.figure("stall", 0.7, "s", at_most=0.5)
    report.figure("pause", 0.7, "s", at_most=1)
    report.figure("memory", 3, "MiB")
    assert [figure.met for figure in report.figures] == [False, True, None]
