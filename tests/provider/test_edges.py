"""MPI programs that handle their errors, or that end with work outstanding."""

import os
import signal

import pytest

from fabricctl.provider import VARIABLES
from harness.daemons import until

pytestmark = pytest.mark.slow

# The shell outlives its rank, so that the launcher is not the first to end the job.
HIDING_ITS_END = "sh", "-c", '"$@"; echo "ended with $?"; exec sleep 100', "-"


def test_open_mpi_never_sleeps_and_its_truncated_ssend_returns(open_mpi, shared_nodes):
    output = open_mpi.run(
        shared_nodes, 2, open_mpi.build("errors.c"), "truncated_ssend=64", "truncated_ssend=100000"
    )
    assert output.count("truncated_ssend passed") == 2 and "slept" not in output


def test_open_mpi_returns_errors_for_a_dead_rank_and_for_no_other(open_mpi, shared_nodes):
    with open_mpi.started(shared_nodes, 3, *HIDING_ITS_END, open_mpi.build("errors.c"), "surviving=5") as job:
        until(lambda: job.has_said("rank 1 has survived"))


@pytest.mark.parametrize("receiver", ["receives", "dies"])
def test_finalize_waits_for_a_freed_send_unless_its_receiver_dies(mpich, two_nodes, folder, receiver):
    program = *HIDING_ITS_END, mpich.build("errors.c"), "freed_send=4000000"
    with mpich.started(two_nodes, 2, *program, env=VARIABLES | {"GO": f"{folder}/go"}) as job:
        until(lambda: job.has_said("waiting"))
        until(lambda: not two_nodes[0].status()["endpoints"])
        if receiver == "receives":
            (folder / "go").touch()
        else:
            os.kill(two_nodes[1].status()["endpoints"][0]["pid"], signal.SIGKILL)
        until(lambda: job.output().count("ended with") == 2)
        assert job.output().count("ended with 0") == (2 if receiver == "receives" else 1), job.output()
