import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import releases
from harness.ctl import environment

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture(scope="session", autouse=True)
def old_release():
    if lack := releases.history_lacks():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {lack}")
    releases.build()


@pytest.fixture
def client(cluster):
    """Starts one of programs/ on a release's SDK. It is killed when the test ends, before its daemon."""
    with contextlib.ExitStack() as stack:

        def start(release, daemon, program, *arguments, **env):
            command = [sys.executable, PROGRAMS / f"{program}.py", *arguments]
            env = environment(**env | {"FABRIC_SOCKET": daemon.socket, "PYTHONPATH": ""} | release.env)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, env=env, text=True, **pipes))
            stack.callback(process.kill)
            return process

        yield start
