"""A thousand ranks fit on a screen."""

from fabric_core.waits import EndpointReport, NodeReport, Queued, SourceLine, Stack, Wait, WaitReport
from fabricctl.hangs.findings import examine
from fabricctl.hangs.graph import compare
from fabricctl.hangs.view import show

SIZE = 1000


def address(rank):
    return f"n{rank % SIZE // 50}/job.{rank % SIZE}"


def screen(capsys, waits_of, queued_at=lambda rank: [], stacks=()):
    reports = {}
    for rank in range(SIZE):
        said = WaitReport(waits_of(rank), queued_at(rank), job="job", job_size=SIZE, stacks=list(stacks))
        node = address(rank).partition("/")[0]
        report = reports.setdefault(node, NodeReport(node, [], {}, []))
        report.endpoints.append(EndpointReport(address(rank), 0, rank, 1, {}, answer=said))
    (graph,) = compare(list(reports.values()), list(reports.values()), {}, 1.0).values()
    show(examine(graph), list(graph.endpoints.values()), {}, len(reports), bool(stacks))
    output = capsys.readouterr().out
    assert sum(len(line) // 80 + 1 for line in output.splitlines()) <= 24
    return output


def test_a_ring_of_receives_is_one_cycle_and_one_row(capsys):
    output = screen(capsys, lambda rank: [Wait("receive", 1, 9.0, address(rank + 1), rank, 8, blocked=True)])
    assert "a cycle of 1000" in output and "ranks 0-999 (job on 20 nodes)" in output and "tag 0-999" in output


def test_the_one_rank_outside_a_collective_stands_out(capsys):
    def waits_of(rank):
        label = "Allreduce #4 on MPI_COMM_WORLD"
        return (
            []
            if rank == 617
            else [Wait("receive", 1, 9.0, address(rank + 1), 4, 9, label=label, blocked=True)]
        )

    output = screen(capsys, waits_of)
    assert (
        "rank 617 (n12/job.617) has not entered Allreduce #4" in output and "ranks 0-616, 618-999" in output
    )


def test_a_wrong_tag_on_every_rank_is_one_problem_and_one_stack(capsys):
    frame = SourceLine("/project/halo.py", 12, "exchange", "comm.recv(source=left, tag=rank)")
    output = screen(
        capsys,
        lambda rank: [Wait("receive", 1, 9.0, address(rank - 1), rank, 8, blocked=True, frame=frame)],
        lambda rank: [Queued(address(rank - 1), rank + 1, 8)],
        [Stack("thread MainThread", (frame,))],
    )
    assert "Problems: 1 found" in output and "Likewise ranks 1-999" in output
    assert output.count("/project/halo.py:12 in exchange") == 1
