"""Open MPI's own launcher, on hosts that share neither a network stack, nor a name, nor variables."""

import pytest

from harness.ctl import fabricctl
from harness.mpi import MODEST, carried

pytestmark = [pytest.mark.netns, pytest.mark.long]


def test_open_mpi_gets_the_variables_to_other_hosts(open_mpi, testbed, folder):
    a, b = testbed.start("a", "b")
    socket = folder / "run/fabricd.sock"  # the same path on each host
    socket.parent.mkdir()
    for daemon in a, b:
        link = f"mount -t tmpfs tmpfs {socket.parent} && ln -s {daemon.socket} {socket}"
        testbed.host(daemon.name).run("sh", "-c", link)
    login = f"{' '.join(b.prefix)} unshare --uts env -i PATH=$PATH HOME={folder}"
    (folder / "login").write_text(f'#!/bin/sh\nshift; exec {login} sh -c "hostname b; $*"\n')
    (folder / "login").chmod(0o755)
    hosts = (
        "--prtemca",
        "plm_ssh_agent",
        folder / "login",
        "--host",
        f"localhost,{testbed.rails[0].addresses['b']}",
    )
    program = open_mpi.build("messages.c"), "sizes=1000000", "one_sided=300000"
    env = {name: value for name, value in MODEST.items() if "btl" not in name}
    done = fabricctl(
        "exec", "--socket", socket, *open_mpi.mpiexec(), *hosts, "-n", 2, *program, prefix=a.prefix, env=env
    )
    assert done.returncode == 0 and done.stdout.count("passed on 2 ranks") == 2, done.stderr
    assert min(carried(a), carried(b)) > 1_000_000
