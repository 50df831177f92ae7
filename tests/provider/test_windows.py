"""MPI's one-sided operations on both libraries, with the links' counters as proof."""

import json

import pytest

from fabricctl.provider import VARIABLES
from harness.ctl import fabricctl
from harness.daemons import until
from harness.mpi import carried
from harness.namespaces import links_of

pytestmark = pytest.mark.slow

CASES = [
    "many_in_an_epoch=20000",
    "accumulates=3",
    "accumulates=20000",
    "partitioned=50000",
    "computing_target=200",
]


@pytest.mark.parametrize("ranks", [2, pytest.param(6, marks=pytest.mark.long)])
def test_windows_go_over_our_links_even_while_their_target_computes(mpi, shared_nodes, ranks):
    before = [carried(daemon) for daemon in shared_nodes]
    # Intel MPI is offered no atomics, so it counts only in a target that calls it.
    cases = [case for case in CASES if mpi.name != "intel" or not case.startswith("computing_target")]
    output = mpi.run(shared_nodes, ranks, mpi.build("windows.c"), *cases)
    assert output.count(f" passed on {ranks} ranks") == len(cases) and "nodefabric:" not in output, output
    assert all(carried(daemon) - sent > 2_000_000 for daemon, sent in zip(shared_nodes, before, strict=True))
    until(lambda: not any(daemon.status()["endpoints"] for daemon in shared_nodes))
    listed = fabricctl("jobs", "--finished", "--json", "--socket", shared_nodes[0].socket).stdout
    job = json.loads(listed)["jobs"][0]
    assert (job["ranks"], job["nodes"]) == (ranks, ["a", "b"])
    assert min(job["tx_bytes"], job["rx_bytes"]) > 4_000_000


def test_mpich_reads_a_strided_message_above_its_eager_threshold(mpich, shared_nodes):
    env = VARIABLES | {"MPIR_CVAR_CH4_OFI_EAGER_THRESHOLD": "16384"}
    assert "strided passed" in mpich.run(shared_nodes, 2, mpich.build("messages.c"), "strided=50000", env=env)


@pytest.mark.parametrize("library", ["mpich", pytest.param("openmpi", marks=pytest.mark.long)])
def test_each_atomic_is_applied_once_while_a_rail_is_cut_and_the_daemons_restart(install, library, testbed):
    mpi, daemons = install(library), testbed.start("a", "b", rails=2, mbit=400, peer_timeout=60)

    with mpi.started(daemons, 2, mpi.build("windows.c"), "counting=100000") as job:
        job.streams_on(testbed.rails[0], 1_000_000)
        testbed.rails[0].black_hole()
        for daemon in daemons:
            job.streams_on(testbed.rails[1], 1_000_000)
            assert fabricctl("restart", "--force", "--socket", daemon.socket).returncode == 0
        job.streams_on(testbed.rails[1], 1_000_000)
        assert not links_of(daemons[0], rail="r0", state="up")
        job.end_input()
        assert job.wait() == 0 and "counting passed" in job.output(), job.output()
