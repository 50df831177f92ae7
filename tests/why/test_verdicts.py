import pytest

from fabric_core.waits import EndpointReport, NodeReport, Queued, Wait, WaitReport
from fabricctl.hangs.findings import LONG, examine
from fabricctl.hangs.graph import compare
from fabricctl.hangs.phrases import addresses


@pytest.mark.parametrize("early", [Queued("a/middle", 7, 0), Queued("a/head", 8, 0)], ids=["tag", "source"])
@pytest.mark.parametrize(("age", "cpu", "problem"), [(9, 1, False), (9, 0, True), (LONG + 1, 1, True)])
def test_early_message_is_no_problem_while_the_sender_waits_for_one_at_work(early, age, cpu, problem):
    def look(used):
        said = {
            "a/tail": WaitReport([Wait("receive", 1, age, "a/middle", 8, blocked=True)], [early]),
            "a/middle": WaitReport([Wait("receive", 1, age, "a/head", 0, blocked=True)]),
            "a/head": WaitReport(cpu=used),
        }
        return [
            NodeReport("a", [EndpointReport(who, 0, 1, 0, {}, answer=it) for who, it in said.items()], {}, [])
        ]

    (graph,) = compare(look(0), look(cpu), {}, 1.0).values()
    assert [(finding.kind, finding.problem) for finding in examine(graph)] == [("mismatch", problem)]


def test_lone_name_that_ends_in_a_digit_is_not_shown_as_a_range():
    assert addresses(["a/md5", *(f"a/job.{rank}" for rank in range(5))]) == "a/md5, job.[0-4] on a"
