from random import Random

import pytest

from fabric_core.limits import MAX_STRANGERS
from fuzz.bench import Bench
from fuzz.targets import TARGETS
from nodefabric._libnf.core import RECEIVE


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_bad_input_is_refused_and_harms_nobody_else(name):
    attempt, seeds = TARGETS[name]
    for seed in range(seeds):
        attempt(Random(seed))


@pytest.mark.parametrize("patience", [0, 1])
def test_naming_nodes_that_do_not_exist_takes_bounded_memory(patience):
    bench = Bench(patience)
    for number in range(2 * MAX_STRANGERS):
        bench.victim.start(RECEIVE, f"nowhere{number}/name")
    bench.run(12)
    assert len(bench.node.peers) == MAX_STRANGERS
    bench.check_unharmed()
