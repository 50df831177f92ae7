"""MPI programs on real daemons. Their promises are the `check_` functions under programs/."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from harness.ctl import FABRICCTL
from harness.jobs import succeed

HERE = Path(__file__).parent
PROGRAMS = HERE / "programs"
HEAT = HERE.parents[1] / "examples" / "heat.py"
pytestmark = pytest.mark.slow


def keep_promises(daemons, ranks, module, *names, **options):
    tree = ast.parse((PROGRAMS / f"{module}.py").read_text())
    every = [node.name for node in tree.body if getattr(node, "name", "").startswith("check_")]
    assert succeed(daemons, ranks, PROGRAMS, module, *names, **options).split() == (list(names) or every)


@pytest.mark.parametrize("module", ["messages", "collectives"])
@pytest.mark.parametrize(
    ("ranks", "nodes", "eager_limit"), [(1, "a", 65536), (4, "ab", 0), (7, "abc", 65536)]
)
def test_programs_behave_as_the_standard_says(cluster, module, ranks, nodes, eager_limit):
    keep_promises(cluster.start(*nodes, eager_limit=eager_limit), ranks, module, cyclic=ranks == 7)


@pytest.mark.parametrize(("ranks", "nodes"), [(2, "a"), (5, "ab")])
def test_collectives_whose_ranks_disagree_on_the_size_raise(cluster, ranks, nodes):
    keep_promises(cluster.start(*nodes), ranks, "sizes")


def test_a_receive_that_raises_memory_error_loses_no_message(cluster):
    pytest.importorskip("_testcapi")
    keep_promises(cluster.start("a"), 1, "no_memory")


def test_intercommunicators_join_two_groups(cluster):
    keep_promises(cluster.start("a", "b"), 5, "intercomms")


def test_datatypes_describe_the_right_bytes(cluster):
    keep_promises(cluster.start("a"), 1, "datatypes")


@pytest.mark.parametrize("module", ["guards", "buffers"])
def test_mistakes_are_refused_with_a_reason(cluster, module):
    keep_promises(cluster.start("a"), 2, module)


def test_every_pair_can_connect_at_once_in_ialltoallw(cluster):
    keep_promises(
        cluster.start(*"abcdefgh", kind="udp"), 48, "failures", "check_every_pair_talks_at_once_in_ialltoallw"
    )


@pytest.mark.netns
def test_probe_finds_every_message_though_datagrams_are_lost(testbed):
    daemons = testbed.start(*"abcd", rails=1, kind="udp")
    testbed.rails[0].lose(5)
    keep_promises(daemons, 48, "failures", "check_probe_finds_every_unexpected_message", cyclic=True)


def test_48_ranks_join_while_their_daemons_start():
    command = [*FABRICCTL, "run", "-n", "48", "--nodes", "4", "--mpi4py", sys.executable]
    promise = "check_all_ranks_start_together"
    assert subprocess.check_output([*command, PROGRAMS, "failures", promise], text=True).split() == [promise]


def test_many_live_datatypes_do_not_break_alltoallw(cluster):
    keep_promises(
        cluster.start("a", "b"), 48, "failures", "check_hundreds_of_live_datatypes_do_not_disturb_one_more"
    )


@pytest.mark.parametrize(
    ("eager_limit", "rails", "links"),
    [(56, 1, 5), (2000, 2, 1), (4096, 3, 1), (8192, 4, 1), (16384, 1, 8), (65536, 4, 2)],
)
def test_nothing_hangs_at_the_eager_limit(cluster, monkeypatch, eager_limit, rails, links):
    monkeypatch.setenv("EAGER_LIMIT", str(eager_limit))
    promises = ["check_gather_bcast_and_ping_pong_cross_the_eager_limit"]
    promises += ["check_order_holds_past_65536_messages"] * (links == 8)
    keep_promises(
        cluster.start("a", "b", rails=rails, links=links, eager_limit=eager_limit), 32, "failures", *promises
    )


@pytest.mark.parametrize("ranks", [1, 6])
def test_heat_solver_gives_the_numbers_that_it_gives_on_open_mpi(cluster, ranks):
    assert (
        succeed(cluster.start("a", "b"), ranks, HEAT, "--size", 48, "--steps", 200).splitlines()[-1]
        == "mean temperature 13.178147330, digest 38aeb46430a76a5c"
    )
