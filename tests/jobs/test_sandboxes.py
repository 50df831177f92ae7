"""Where a system call is refused, a job on one machine works, or the error names that call."""

import errno
import os
import subprocess
import sys

import pytest

from fabricd.clients import _resources
from fabricd.errors import Refusal
from harness.ctl import FABRICCTL, ROOT

pytestmark = pytest.mark.slow

HELLO = sys.executable, ROOT / "examples/hello.py"


def refusing(folder, call, argument=0):
    options = f"-DCALL=SYS_{call}", f"-DARGUMENT={argument}", "-o", folder / "sandbox"
    subprocess.run(["gcc", ROOT / "tests/harness/sandbox.c", *options], check=True)
    return folder / "sandbox"


def test_a_job_on_two_private_nodes_needs_no_netlink(bare):
    sandbox = refusing(bare.folder, "socket", "AF_NETLINK")
    assert "rank 0 heard rank 1" in bare.succeed(sandbox, *FABRICCTL, "run", "-n", 2, "--nodes", 2, *HELLO)


@pytest.mark.parametrize("call", ["memfd_create", "eventfd2", "socketpair"])
def test_a_refused_call_is_named_and_not_taken_for_a_limit(bare, call):
    done = bare.run(refusing(bare.folder, call), sys.executable, "-m", "fabricd")
    assert done.returncode == 1 and f"the system call {call.rstrip('2')} is refused" in done.stderr


@pytest.mark.parametrize("code", [errno.EPERM, errno.EACCES, errno.ENOSYS, errno.EMFILE, errno.ENOMEM])
def test_a_running_daemon_tells_a_refusal_from_a_limit(code):
    with pytest.raises(Refusal) as caught, _resources():
        raise OSError(code, os.strerror(code))
    is_limit = code in (errno.EMFILE, errno.ENOMEM)
    assert ("limit" in str(caught.value), "sandbox" in str(caught.value)) == (is_limit, not is_limit)
