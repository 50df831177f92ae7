import os
import shutil
import subprocess
import sys

import pytest


@pytest.fixture
def fabricctl():
    """Runs a command against one daemon."""

    def run(daemon, *arguments, prefix=()):
        command = [*prefix, sys.executable, "-m", "fabricctl", *arguments, "--socket", daemon.socket]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run


@pytest.fixture
def tool():
    """Finds a program that a test cannot do without."""

    def find(name):
        if path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
            return path
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {name}; see .ci/packages")

    return find
