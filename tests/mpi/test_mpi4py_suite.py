"""mpi4py's own tests, unchanged. One pass runs in CI. The `long` ones take about twenty minutes."""

import re

import pytest

from harness.jobs import endings, succeed
from harness.mpi4py_suite import fetch_suite

CORE = "p2p_buf p2p_buf_matched p2p_obj p2p_obj_matched request status cco_buf cco_vec cco_obj msgzero"
FURTHER = (
    "cco_nb_buf cco_nb_vec cco_pr_buf cco_pr_vec cco_ngh_buf cco_ngh_obj cco_pr_ngh_buf address attributes "
    "buffer comm comm_topo datatype environ errhandler errorcode exceptions grequest group info mpimem "
    "msgspec op pack pickle threads"
)
# These demand what is mpi4py's own rather than MPI's, or what docs/reference/mpi4py.md lists as missing.
EXPECTED_FAILURES = {
    "test_op.TestOp.testCreateMany",  # that a 33rd operation is refused
    "test_errhandler.TestErrhandlerComm.testCreate",  # and a 33rd error handler
    "test_datatype.TestDatatype.testContiguousBigMPI",  # how it gets round 32-bit counts
    "test_exceptions.TestExcCommNull.testInterNull",
    "test_msgspec.TestMessageRMA.testMessageBad",
    "test_msgspec.TestMessageCAIBuf.testDescrType",  # checks of a field that nothing here reads
    "test_msgspec.TestMessageCAIBuf.testDescrWarning",
    # That host memory which claims to be a GPU's cannot be read through an `MPI.buffer`.
    *(
        f"test_msgspec.TestMessageSimple{kind}.testBuffer"
        for kind in ("CAIBuf", "DLPackGPUBuf", "DLPackGPUBufV0")
    ),
}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.xdist_group("late")]
PASSES = [
    pytest.param(ranks, eager_limit, marks=() if ranks == 2 and eager_limit else pytest.mark.long)
    for ranks in (1, 2, 3, 4)
    for eager_limit in (65536, 0)
]


@pytest.fixture(scope="module")
def suite():
    return fetch_suite()


def failures(suite, daemons, ranks, files, most_skipped):
    """The tests that failed on any rank."""
    arguments = ["-m", "unittest", "-q", *(f"test_{name}" for name in files.split())]
    failed = set()
    for status, output in endings(daemons, ranks, *arguments, cwd=suite, timeout=850):
        verdict = re.search(r"^Ran \d{3,} tests.*\n\n(OK|FAILED)", output, re.M)
        own = re.findall(r"^(?:ERROR|FAIL): \w+ \(([\w.]+)\)", output, re.M)
        # A rank may yet crash or hang after its verdict, as it finalizes.
        assert verdict and (verdict[1], status) == (("FAILED", 1) if own else ("OK", 0)), output[-3000:]
        assert sum(map(int, re.findall(r"skipped=(\d+)", output))) <= most_skipped, output[-200:]
        failed.update(own)
    return failed


@pytest.mark.parametrize(("ranks", "eager_limit"), PASSES)
def test_point_to_point_and_collectives_pass_with_none_skipped(suite, cluster, ranks, eager_limit):
    assert not failures(suite, cluster.start("a", "b", eager_limit=eager_limit), ranks, CORE, 0)


@pytest.mark.long
@pytest.mark.netns
@pytest.mark.parametrize("ranks", [2, 4])
def test_point_to_point_and_collectives_pass_over_lossy_udp(suite, testbed, ranks):
    daemons = testbed.start("a", "b", rails=1, kind="udp")
    testbed.rails[0].lose(1)
    assert not failures(suite, daemons, ranks, CORE, 0)


@pytest.mark.long
def test_further_files_pass_but_for_known_differences(suite, cluster):
    assert failures(suite, cluster.start("a", "b"), 3, FURTHER, 100) == EXPECTED_FAILURES


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "command"),
    [
        (1, "-m unittest test_util_dtlib"),
        (1, "-m unittest test_util_pool"),
        (3, "-m mpi4py.futures ../demo/futures/test_futures.py"),
    ],
)
def test_the_files_for_mpi4pys_python_modules_pass(suite, cluster, monkeypatch, ranks, command):
    monkeypatch.setenv("MPI4PY_TEST_SPAWN", "0")
    assert "\nOK" in succeed(cluster.start("a", "b"), ranks, *command.split(), cwd=suite, timeout=850)
