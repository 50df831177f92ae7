"""Boots the virtual machine once for each folder beside this file, and runs that folder's tests in it.

To run some of them and watch: tools/guest-run .venv/bin/pytest tests/guest/rdma -k NAME
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.tools import succeeds

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PROGRAMS = ["qemu-system-x86_64", "busybox", "cpio", "depmod", "rdma", "nft", "apt-get"]
PYVERBS = Path("/usr/lib/python3/dist-packages/pyverbs")
TIMEOUT = 1800

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(TIMEOUT + 120)]


def missing(suite):
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    absent = [program for program in PROGRAMS if not shutil.which(program, path=path)]
    if suite == "rdma" and not any(PYVERBS.glob(f"device.{sys.implementation.cache_tag}-*.so")):
        absent.append("python3-pyverbs for this version of Python")
    return absent


def run_in_guest(suite, *options, variables=()):
    if absent := missing(suite):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"the guest needs {', '.join(absent)}; see the head of tools/guest-run")
    runner = ["tools/guest-run", "--systemd"] if suite == "systemd" else ["tools/guest-run"]
    # An import takes fifteen times as long in there, so only the plugins in use are loaded.
    environment = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", f"CI={os.environ.get('CI', '')}", *variables]
    plugins = ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        *plugins,
        "-v",
        *options,
        "--timeout=600",
        "--durations=15",
        str(HERE / suite),
    ]
    result = subprocess.run(
        [*runner, *environment, *command], cwd=ROOT, env=os.environ | {"GUEST_TIMEOUT": str(TIMEOUT)}
    )
    assert result.returncode == 0, "the guest's own report is in the captured output"


@pytest.mark.parametrize(
    ("suite", "chosen"),
    [
        ("rdma", ""),
        pytest.param("rdma", "long", marks=pytest.mark.long),
        pytest.param("systemd", "", marks=pytest.mark.xdist_group("late")),
    ],
)
def test_suite_passes_in_the_guest(suite, chosen):
    run_in_guest(suite, "-m", chosen)


@pytest.mark.long
@pytest.mark.timeout(2 * TIMEOUT)
def test_a_current_pyverbs_is_built_by_one_command_and_passes_too(tmp_path):
    """PyPI's pyverbs holds a copy of rdma-core's source."""
    succeeds(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", tmp_path, "pyverbs==59.0")
    succeeds("tar", "-xf", "pyverbs-59.0.tar.gz", "--strip-components=1", cwd=tmp_path)
    command = "-m", "fabricctl", "build-pyverbs", tmp_path / "rdma-core", "--target", tmp_path / "site"
    succeeds(sys.executable, *command, env=os.environ | {"CFLAGS": "-O0"})
    shutil.rmtree(tmp_path / "rdma-core")
    run_in_guest("rdma", "-k", "not crowd", variables=[f"PYTHONPATH={tmp_path / 'site'}"])
