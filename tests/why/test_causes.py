"""One mistake is one problem, and two are two. The reports are those of a client that names nothing."""

import pytest

from fabric_core.waits import EndpointReport, NodeReport, Queued, Wait, WaitReport
from fabricctl.hangs.findings import examine
from fabricctl.hangs.graph import compare

WORLD, DERIVED, TORCH = 8, 1 << 62 | 0xABC << 2, 1 << 61 | 0xDEF << 2 | 3
IDLE, STOPPED = [], None


def at(rank):
    return None if rank is None else f"a/job.{rank}"


def recv(source, tag=0, context=WORLD, label=""):
    return Wait("receive", 1, 9.0, at(source), tag, context, label=label, blocked=True)


def send(to, tag=0):
    return Wait("send", 1, 9.0, at(to), tag, WORLD, blocked=True)


def posted(source, tag):
    return Wait("receive", 2, 9.0, at(source), tag, WORLD)


def barrier(source, name="Barrier", context=WORLD):
    return recv(source, 1, context + 1, f"{name} #1 on MPI_COMM_WORLD")


def has(source, tag, context=WORLD):
    return Queued(at(source), tag, context)


def problems(*ranks):
    def report(rank, items):
        waits, queued = ([each for each in items or () if isinstance(each, kind)] for kind in (Wait, Queued))
        said = None if items is STOPPED else WaitReport(waits, queued, job="job", job_size=len(ranks))
        return EndpointReport(at(rank), 0, rank, 0, {}, stopped=said is None, answer=said)

    look = [NodeReport("a", [report(*each) for each in enumerate(ranks)], {}, [])]
    (graph,) = compare(look, look, {}, 1.0).values()
    return [finding for finding in examine(graph) if finding.problem]


CASES = {
    "a wrong tag, and the rest in a barrier": (
        [[send(1, 7)], [recv(0, 8), has(0, 7)], [barrier(1)]],
        ["mismatch"],
        "This deadlocks ranks 0-2",
    ),
    "a wrong tag both ways": (
        [[recv(1, 8), has(1, 7)], [recv(0, 8), has(0, 7)]],
        ["mismatch"],
        "Likewise rank 1",
    ),
    "a wrong tag behind a send in Waitall": (
        [[send(1, 7), posted(1, 8), has(1, 7)], [send(0, 7), posted(0, 8), has(0, 7)]],
        ["mismatch"],
        "only the tag differs",
    ),
    "a rank missing from a subgroup's collective, and the rest in a barrier": (
        [[barrier(1)], [barrier(3, "Allreduce", DERIVED)], [barrier(3)], IDLE],
        ["collective"],
        "rank 3 (a/job.3) has not entered Allreduce",
    ),
    "two wrong tags": ([[recv(1, 8), has(1, 7)], [recv(0, 5), has(0, 4)]], ["mismatch"] * 2, "tag 8"),
    "a wrong tag under a wildcard": ([[recv(None, 8), has(1, 7)], [barrier(0)]], ["mismatch"], "any source"),
    "a wrong tag up a pipeline": (
        [IDLE, [recv(0, 8), has(0, 7)], [recv(1, 4), has(1, 3)]],
        ["mismatch"],
        "Meanwhile rank 0 is idle, outside the fabric. It holds up rank 2",
    ),
    "a wrong source": (
        [[recv(2, 7), has(1, 7)], [barrier(0)], [barrier(0)]],
        ["mismatch"],
        "the source differs",
    ),
    "a cycle beside another rank's message": (
        [[recv(1), has(2, 0)], [recv(0)], IDLE],
        ["deadlock"],
        "cycle of 2",
    ),
    "a cycle, and the rest in a barrier": (
        [[recv(1)], [recv(0)], [barrier(1)]],
        ["deadlock"],
        "holds up rank 2",
    ),
    "the same cycle in each pair": (
        [[send(1)], [send(0)], [send(3)], [send(2)]],
        ["deadlock"],
        "Likewise ranks 2-3",
    ),
    "two unlike cycles": ([[send(1)], [send(0)], [recv(3)], [recv(2)]], ["deadlock"] * 2, "receives first"),
    "a rank in another collective": (
        [[barrier(1, "Bcast")], [barrier(0)], [barrier(0)]],
        ["collective"],
        "rank 0 (a/job.0) has not entered Barrier #1",
    ),
    "two roots": ([[barrier(1, "Bcast")], [barrier(0, "Bcast")]], ["deadlock"], "the same root"),
    "a stopped rank": ([STOPPED, [recv(0, 8), has(0, 7)], [barrier(0)]], ["no answer"], "holds up ranks 1-2"),
    "a wrong communicator": (
        [[recv(1, 7, DERIVED), has(1, 7)], IDLE],
        ["mismatch"],
        "communicator 000abc, beside a message from rank 1 with tag 7 on MPI_COMM_WORLD",
    ),
    "a wrong tag in torch": (
        [[recv(1, 8, TORCH, "the receive from rank 1 with tag 8 on torch group 0"), has(1, 7, TORCH)], IDLE],
        ["mismatch"],
        "tag 8, torch group",
    ),
}


@pytest.mark.parametrize(("ranks", "kinds", "words"), CASES.values(), ids=CASES)
def test_only_causes_are_problems(ranks, kinds, words):
    found = problems(*ranks)
    assert [finding.kind for finding in found] == kinds
    assert words in found[0].text and "context" not in found[0].text
