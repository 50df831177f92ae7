"""The examples for Dask and PyTorch, run as their docstrings say."""

import sys

import pytest

from benchmarks import ROOT
from benchmarks.kit import engines

pytestmark = [pytest.mark.slow, pytest.mark.netns, pytest.mark.xdist_group("late")]


@pytest.fixture
def python(testbed):
    """Runs in a namespace, as both engines look up host names."""
    node, _ = engines.start_nodes(testbed)
    return lambda *words: testbed.hosts["a"].run(
        "env", f"FABRIC_SOCKET={node.socket}", sys.executable, *words
    )


def test_the_dask_example_shuffles_every_row(python):
    assert python(ROOT / "examples/dask_shuffle.py").startswith("345600 rows shuffled among fabric://a:")


def test_the_torch_example_finds_its_line(python):
    output = python("-m", "torch.distributed.run", "--nproc-per-node", 2, ROOT / "examples/torch_ddp.py")
    assert output == "2 ranks agree on y = 3.00 x + 2.00\n"
