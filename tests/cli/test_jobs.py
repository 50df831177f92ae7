"""`fabricctl jobs`."""

import json
import signal

import pytest
from click.testing import CliRunner

import nodefabric.sync
from fabricctl.main import main
from harness.daemons import until
from harness.jobs import started

pytestmark = pytest.mark.slow

PROGRAM = "import signal, nodefabric.sync as s; ep = s.join(); ep.recv() if ep.rank else signal.pause()"


def jobs(node, *options):
    return CliRunner().invoke(main, ["jobs", "--socket", node.socket, *options])


def states(node):
    return [job["states"] for job in json.loads(jobs(node, "--json").stdout)["jobs"]]


def test_a_job_is_one_row_from_any_node_and_other_endpoints_are_none(shared_nodes):
    a, b = shared_nodes
    with nodefabric.sync.open("server.1", socket=a.socket), started(shared_nodes, 3, "-c", PROGRAM) as ranks:
        until(lambda: states(b) == [{"waiting": 2, "running": 1}])
        (job,) = json.loads(jobs(b, "--json").stdout)["jobs"]
        assert (job["size"], job["ranks"], job["nodes"], job["command"][-1]) == (3, 3, ["a", "b"], PROGRAM)

        ranks[1][0].kill()
        ranks[2][0].send_signal(signal.SIGSTOP)
        until(lambda: states(a) == [{"running": 1, "stopped": 1}])
        _, row = jobs(a).stdout.splitlines()
        assert row.startswith(job["job"]) and "2 of 3  a, b   1 running, 1 stopped" in row
    until(lambda: jobs(a).stdout == "No jobs.\n")


def test_a_job_whose_ranks_have_not_all_come_is_joining(shared_nodes):
    only_rank_0 = f"import os\nif os.environ['FABRIC_RANK'] == '0': {PROGRAM}"
    with started(shared_nodes, 2, "-c", only_rank_0):
        until(lambda: states(shared_nodes[1]) == [{"joining": 1}])


def test_a_node_that_does_not_answer_is_named(cluster):
    a, _ = cluster.make("a", "b")
    result = jobs(a.start())
    assert result.exit_code == 1
    assert result.stdout.startswith("No jobs.\nnode b is left out: ")
