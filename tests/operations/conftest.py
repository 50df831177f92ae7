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
