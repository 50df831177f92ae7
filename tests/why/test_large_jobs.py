"""A thousand ranks fit on a screen."""

from fabric_core.waits import EndpointReport, NodeReport, Wait, WaitReport
from fabricctl.hangs.findings import examine
from fabricctl.hangs.graph import compare
from fabricctl.hangs.view import show

SIZE = 1000


def address(rank):
    return f"n{rank % SIZE // 50}/job.{rank % SIZE}"


def screen(capsys, waits_of):
    reports = {}
    for rank in range(SIZE):
        said = WaitReport(waits_of(rank), job="job", job_size=SIZE)
        node = address(rank).partition("/")[0]
        report = reports.setdefault(node, NodeReport(node, [], {}, []))
        report.endpoints.append(EndpointReport(address(rank), 0, rank, 1, {}, answer=said))
    (graph,) = compare(list(reports.values()), list(reports.values()), {}, 1.0).values()
    show(examine(graph), list(graph.endpoints.values()), {}, len(reports))
    output = capsys.readouterr().out
    assert sum(len(line) // 80 + 1 for line in output.splitlines()) <= 24
    return output


def test_a_ring_of_receives_is_one_cycle_and_one_row(capsys):
    output = screen(capsys, lambda rank: [Wait("receive", 1, 9.0, address(rank + 1), rank, 8, blocked=True)])
    assert "a cycle of 1000" in output and "job.[0-999] on 20 nodes" in output and "tag 0-999" in output


def test_the_one_rank_outside_a_collective_stands_out(capsys):
    def waits_of(rank):
        label = "Allreduce #4 on MPI_COMM_WORLD"
        return (
            []
            if rank == 617
            else [Wait("receive", 1, 9.0, address(rank + 1), 4, 9, label=label, blocked=True)]
        )

    output = screen(capsys, waits_of)
    assert "n12/job.617 has not entered Allreduce #4" in output and "job.[0-616, 618-999]" in output
