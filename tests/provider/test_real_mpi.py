"""C and Fortran programs on each MPI library, over two nodes, with the links' counters as proof.

The cases of `failures.c` replay bugs of other transports, and that file names the report of each.
"""

import pytest

from harness.ctl import fabricctl
from harness.mpi import carried
from harness.namespaces import links_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MESSAGES = (
    "sizes=5000000 strided=3 strided=50000 synchronous=5 to_self=7 graph=20 cancelled=6 claimed=100 "
    "claimed=300000 truncated=100 truncated=300000 unexpected=12000 threads=3 one_sided=3000000"
)
SHAPES = [(1, 1), (2, 1), (3, 1), (4, 1), (1, 5), (1, 8)]  # rails, and links on each
LIMITS = [56, 2000, 4096, 8192, 16384, 65536]


def passes(mpi, daemons, ranks, program, cases, at_least, **options):
    """`at_least` is the bytes that each node must send."""
    before = [carried(daemon) for daemon in daemons]
    output = mpi.run(daemons, ranks, mpi.build(program), *cases.split(), timeout=800, **options)
    assert output.count(f" passed on {ranks} ranks") == len(cases.split()), output
    assert "nodefabric:" not in output
    assert all(carried(daemon) - sent >= at_least for daemon, sent in zip(daemons, before, strict=True))


def on_ranks(stated):
    """Six ranks in CI. The long tests have as many as the bug's report had, or as one machine can run."""
    return pytest.mark.parametrize("ranks", [6, pytest.param(stated, marks=pytest.mark.long)])


def test_messages_of_every_kind_arrive_intact(mpi, shared_nodes):
    passes(mpi, shared_nodes, 2, "messages.c", MESSAGES, 10_000_000)


def test_a_fortran_program_gets_its_answer_over_the_links(mpi, shared_nodes):
    before = carried(shared_nodes[1])
    assert "pi is 3.14159265 on 4 ranks" in mpi.run(shared_nodes, 4, mpi.build("pi.f90"))
    assert carried(shared_nodes[1]) - before > 800_000


@on_ranks(128)
def test_ialltoallw_is_right_though_every_pair_connects_at_once(mpi, shared_nodes, ranks):
    passes(mpi, shared_nodes, ranks, "failures.c", "crossing", (ranks // 2) ** 2 * 7000)


@on_ranks(168)
def test_probes_find_every_message_over_udp_that_loses_packets_from_the_start(mpi, testbed, ranks):
    testbed.add_rail("a", "b").lose(5)
    daemons = testbed.start("a", "b", kind="udp")
    passes(mpi, daemons, ranks, "failures.c", "probing=8", 50_000)


@on_ranks(2 * 96)
def test_all_of_a_nodes_ranks_may_start_at_once(mpi, shared_nodes, ranks):
    passes(mpi, shared_nodes, ranks, "failures.c", "starting", 1)


@on_ranks(48)
def test_a_datatype_works_however_many_others_exist(mpi, shared_nodes, ranks):
    passes(mpi, shared_nodes, ranks, "failures.c", "datatypes=1024 datatypes=100000", 50_000)


@pytest.mark.parametrize(
    ("number", "ranks"), [(3, 6), *(pytest.param(number, 32, marks=pytest.mark.long) for number in range(6))]
)
def test_gather_and_bcast_are_right_on_both_sides_of_the_eager_limit(mpi, cluster, number, ranks):
    (rails, links), limit = SHAPES[number], LIMITS[number]
    start = {"FABRICD_FIRST_SEQ": str((1 << (16, 32)[number % 2]) - 100)}
    daemons = cluster.start("a", "b", rails=rails, links=links, eager_limit=limit, env=start)
    passes(mpi, daemons, ranks, "failures.c", f"switching={limit}", 36 * limit)


def test_a_node_may_have_a_host_name_as_long_as_kubernetes_gives(mpi, cluster):
    daemons = cluster.start("a", "trainer-0.Z_9-".ljust(63, "z"))
    passes(mpi, daemons, 4, "failures.c", "starting", 1)


def test_job_goes_on_while_a_rail_is_cut_and_the_daemons_restart(mpi, testbed):
    daemons = testbed.start(
        "a", "b", rails=3, kind=["tcp", "tcp", "udp"], mbit=400, priority=1, peer_timeout=60
    )

    with mpi.started(daemons, 2, mpi.build("messages.c"), "stream=1000000") as job:
        job.streams_on(testbed.rails[1], 2_000_000)
        testbed.rails[1].black_hole()
        job.streams_on(testbed.rails[0], 2_000_000)
        for daemon in daemons:
            assert fabricctl("restart", "--force", "--socket", daemon.socket).returncode == 0
            job.streams_on(testbed.rails[2], 2_000_000)
        assert not links_of(daemons[0], rail="r1", state="up")
        job.end_input()
        assert job.wait() == 0 and "stream passed" in job.output(), job.output()
