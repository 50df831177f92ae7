"""The released version, built from the repository's history to run beside today's.

Only its .pyx modules and its client library are compiled, and without optimisation, which takes seconds. It
uses today's interpreter and dependencies, and is chosen by $PYTHONPATH.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.ctl import ROOT

COMMIT = "c77e82b"
FOLDER = ROOT / ".cache" / f"release-{COMMIT}-{sys.implementation.cache_tag}"
PACKAGES = ["fabric/fabric_core", "daemon/fabricd", "client/nodefabric", "client/fabricctl", "client/libnf"]
DIRECTIVES = "language_level=3,annotation_typing=False,auto_pickle=False,infer_types=True,nonecheck=True"


class Release(NamedTuple):
    name: str
    env: dict[str, str]  # what makes a Python process run it


OLD, NEW = Release("old", {"PYTHONPATH": str(FOLDER)}), Release("new", {})


def release_of(pid):
    """The one whose compiled modules a process has loaded."""
    loaded = [Path(part.path) for part in psutil.Process(pid).memory_maps()]
    return OLD if any(FOLDER.resolve() in path.parents for path in loaded) else NEW


def history_lacks():
    """What is missing to build it, if anything."""
    if not shutil.which("git"):
        return "git"
    found = subprocess.run(["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"], cwd=ROOT, capture_output=True)
    return f"commit {COMMIT} in the git history" if found.returncode else ""


def build():
    """Does nothing if it is there. Any number of processes may call this at once."""
    FOLDER.parent.mkdir(exist_ok=True)
    with open(f"{FOLDER}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if FOLDER.exists():
            return
        with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
            site = Path(scratch, "site")
            site.mkdir()
            archive = subprocess.check_output(["git", "archive", COMMIT, *PACKAGES], cwd=ROOT)
            subprocess.run(["tar", "-x", "--strip-components=1"], input=archive, cwd=site, check=True)
            binding = site / "nodefabric/_core.pyx"
            library = " ".join(f"libnf/{path.name}" for path in site.glob("libnf/*.c"))
            binding.write_text(f"# distutils: sources = {library}\n{binding.read_text()}")
            sources = [path.relative_to(site) for path in site.rglob("*.pyx")]
            cythonize = [sys.executable, "-m", "Cython.Build.Cythonize", "-iq", "-j1", "-X", DIRECTIVES]
            env = os.environ | {"CFLAGS": "-O0 -g0 -w -fwrapv -D_GNU_SOURCE=1 -Ilibnf"}
            subprocess.run([*cythonize, *sources], cwd=site, env=env, check=True)
            subprocess.run([sys.executable, "-m", "compileall", "-q", "-d", FOLDER, site], check=True)
            site.rename(FOLDER)
