"""Where Intel MPI differs from MPICH. The long tests also give it every test of the other libraries."""

import pytest

from fabricctl.provider import VARIABLES
from harness.ctl import ROOT, fabricctl
from harness.daemons import until
from harness.mpi import DEADLOCK_CALLS, carried, why

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LAYOUTS = "I_MPI_OFI_TAG_DYNAMIC=1", "MPIR_CVAR_CH4_OFI_TAG_BITS=25", "MPIR_CVAR_CH4_OFI_RANK_BITS=10"


def test_messages_and_windows_go_over_our_links(intel_mpi, shared_nodes):
    before = carried(shared_nodes[0])
    cases = "sizes=1000000", "synchronous=5", "claimed=300000", "one_sided=1000000"
    output = intel_mpi.run(shared_nodes, 2, intel_mpi.build("messages.c"), *cases)
    assert output.count(" passed on 2 ranks") == len(cases) and "nodefabric:" not in output, output
    assert carried(shared_nodes[0]) - before > 3_000_000


def test_an_accumulate_may_be_longer_than_the_providers_atomics(intel_mpi, shared_nodes):
    assert "passed" in intel_mpi.run(shared_nodes, 2, intel_mpi.build("windows.c"), "accumulates=20000")


def test_a_provider_that_the_site_has_chosen_is_overruled(intel_mpi, shared_nodes):
    job = intel_mpi.command(shared_nodes, 2, intel_mpi.build(ROOT / "examples/ring.c"))
    done = fabricctl("exec", "--socket", shared_nodes[0].socket, *job, env={"I_MPI_OFI_PROVIDER": "mlx"})
    assert done.returncode == 0 and done.stdout.count("heard from") == 2, done.stderr


@pytest.mark.parametrize(
    "layout", ["I_MPI_OFI_TAG_DYNAMIC=0", *(pytest.param(each, marks=pytest.mark.long) for each in LAYOUTS)]
)
def test_why_sees_one_job_and_reads_its_tags(intel_mpi, two_nodes, layout):
    env = VARIABLES | {"I_MPI_FABRICS": "ofi"} | dict([layout.split("=")])
    with intel_mpi.started(two_nodes, 6, intel_mpi.build("mistakes.c"), "deadlock=70", env=env) as job:
        until(lambda: job.has_said("waiting"))
        endpoints = [each["name"] for daemon in two_nodes for each in daemon.status()["endpoints"]]
        (name,) = {endpoint.rpartition(".")[0] for endpoint in endpoints}
        _, report = why(two_nodes[0], "--job", name, once_in=DEADLOCK_CALLS)
    said = "\n".join(found["text"] for found in report["findings"] if found["problem"])
    assert "from rank 1, tag 70, MPI_COMM_WORLD" in said and "from rank 0, tag 70, MPI_COMM_WORLD" in said
    assert "to rank 2, tag 71, communicator " in said and "to rank 3, tag 71, communicator " in said
    assert "from rank 5, tag 72, MPI_COMM_WORLD, beside a message from rank 5 with tag 73" in said
