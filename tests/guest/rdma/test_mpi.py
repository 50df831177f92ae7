"""A C program on each MPI library, over UD and RC. The guest installs nothing: run tests/provider first."""

import pytest

from harness.mpi import Library
from harness.rdma import await_links, counting, share

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["mpich", "openmpi"])
def test_ud_and_rc_carry_it(trunk, name):
    library = Library(name)
    await_links(trunk.a, trunk.b, ud0="up", ud1="up")
    with counting(trunk.a, trunk.b) as carried:
        cases = "sizes=3000", "sizes=3000000", "sizes=3000000"
        output = library.run([trunk.a, trunk.b], 2, library.build("messages.c"), *cases, timeout=550)
    assert output.count("passed on 2 ranks") == len(cases)
    assert share(carried, "ud") and share(carried, "rc") and share(carried, ("ud", "rc")) > 0.9, carried
