"""The time of `pip install .` at the commit that is checked out, beside the release. It takes minutes."""

import os
import subprocess
import tempfile
import time
import venv
from pathlib import Path

from benchmarks import ROOT
from benchmarks.kit.report import Report, Unavailable
from harness.releases import COMMIT as RELEASE

# What would spare the build work, or change how it compiles.
UNSET = ("CC", "CFLAGS", "CYTHON_CACHE_DIR", "PYTHONPATH")


def seconds_to_install(repository: Path, commit: str) -> float:
    """From an archive of the commit into a fresh venv, with no cache."""
    archive = subprocess.run(["git", "-C", repository, "archive", commit], capture_output=True)
    if archive.returncode:
        raise Unavailable(f"it needs a git clone that has commit {commit}")
    env = {key: value for key, value in os.environ.items() if key not in UNSET} | {"CCACHE_DISABLE": "1"}
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as target:
        subprocess.run(["tar", "-xC", source], input=archive.stdout, check=True)
        venv.create(target, with_pip=True)
        began = time.monotonic()
        pip = [f"{target}/bin/pip", "install", "--quiet", "--no-cache-dir", "."]
        subprocess.run(pip, cwd=source, env=env, check=True)
        return time.monotonic() - began


def run(report: Report) -> None:
    before, now = (seconds_to_install(ROOT, commit) for commit in (RELEASE, "HEAD"))
    report.figure("pip install .", now, "s", peer=("the release", before), at_most=1.0)
