"""Builds pyverbs, together with the libibverbs and providers of its own release, which it needs to load.

`TARGET/pyverbs` is a link into `TARGET/pyverbs-build-*`, so a build that fails leaves the last one in use.
"""

import http.client
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Final

from fabricctl.common import Failure, plain

RELEASE: Final = "https://github.com/linux-rdma/rdma-core/releases/download/v59.0/rdma-core-59.0.tar.gz"
NEEDS: Final = (
    "It needs gcc, pkg-config, this Python's headers and venv, and libnl's headers "
    "(apt: libnl-route-3-dev; dnf: libnl3-devel)"
)
# The targets to build: the libraries and pyverbs. The programs and the vendors' own bindings would double the
# time.
WANTED: Final = re.compile(r"^((?:lib|python/pyverbs)/[^/\n]+\.so):", re.MULTILINE)
PREFIX: Final = "pyverbs-build-"


def install(source: str, target: Path, tell: Callable[[str], None]) -> None:
    """Build from `source`, and install in `target`. Raises `Failure` or `OSError`."""
    link = target / "pyverbs"
    if link.exists() and not link.is_symlink():
        raise Failure(f"{link} exists. Uninstall that pyverbs first")
    os.umask(0o022)  # the daemon's user must be able to read it
    target.mkdir(parents=True, exist_ok=True)
    home = Path(tempfile.mkdtemp(prefix=PREFIX, dir=target))
    unused = home
    try:
        home.chmod(0o755)
        with tempfile.TemporaryDirectory() as scratch:
            _build(_fetch(source, Path(scratch), tell), Path(scratch, "tools"), home, tell)
        (home / "link").symlink_to(Path(home.name, "pyverbs"))
        last = target / link.resolve().parent.name
        (home / "link").replace(link)
        unused = last
    finally:
        if unused.name.startswith(PREFIX):
            shutil.rmtree(unused, ignore_errors=True)  # another build may have removed it


def _fetch(source: str, scratch: Path, tell: Callable[[str], None]) -> Path:
    path = Path(source).absolute()
    if source.startswith(("https://", "http://")):
        tell(f"Downloading {source}")
        try:
            with urllib.request.urlopen(source, timeout=60) as answer:
                (path := scratch / "download").write_bytes(answer.read())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Failure(f"cannot download {source}: {error}. Give the path of a copy instead") from None
    if not path.exists():
        raise Failure(f"there is no {source}")
    if not path.is_dir():
        (tree := scratch / "source").mkdir()
        _run(f"cannot unpack {source}", "tar", "-xf", path, "-C", tree, "--strip-components=1")
        path = tree
    if not (path / "pyverbs/CMakeLists.txt").exists():
        raise Failure(f"{source} is not rdma-core's source: it has no pyverbs/CMakeLists.txt")
    return path


def _build(source: Path, tools: Path, home: Path, tell: Callable[[str], None]) -> None:
    # Before release 59, pyverbs uses enum members as module constants, which Cython 3.1 no longer exports.
    cython = "cython==3.0.*" if (source / "pyverbs/enums.pyx").exists() else "cython==3.1.*"
    python, ninja = tools / "bin/python", tools / "bin/ninja"
    tell("Installing CMake, Ninja and Cython in a temporary environment")
    _run(f"cannot make an environment. {NEEDS}", sys.executable, "-m", "venv", tools)
    _run("cannot install the tools", python, "-m", "pip", "install", "cmake<4", "ninja", cython)

    settings = {
        "IN_PLACE": 1,  # libibverbs looks for its providers where it was built
        "CMAKE_INSTALL_RUNDIR": "/run",  # for ibacm's socket, whose path would be too long under `home`
        "NO_MAN_PAGES": 1,
        "PYTHON_EXECUTABLE": python,
        "CMAKE_MAKE_PROGRAM": ninja,
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_C_FLAGS_RELEASE": os.environ.get("CFLAGS", "-O2"),
        "CMAKE_SHARED_LINKER_FLAGS": "-Wl,--disable-new-dtags",  # LD_LIBRARY_PATH may name another libibverbs
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    tell("Compiling, which takes some minutes")
    _run(
        f"cannot configure rdma-core. {NEEDS}",
        tools / "bin/cmake",
        "-GNinja",
        "-S",
        source,
        "-B",
        home,
        *options,
    )
    targets = WANTED.findall(_run("cannot list the targets", ninja, "-C", home, "-t", "targets", "all"))
    if not any(name.startswith("python/") for name in targets):
        raise Failure(f"rdma-core's build has left pyverbs out. {NEEDS}")
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    _run("cannot compile rdma-core", ninja, "-C", home, jobs, *targets)

    shutil.rmtree(home / "pyverbs")  # the object files
    shutil.copytree(home / "python/pyverbs", home / "pyverbs")  # some of its files are links to the source
    for path in home.iterdir():
        if not path.is_dir():
            path.unlink()
        elif path.name not in ("etc", "lib", "pyverbs"):
            shutil.rmtree(path)
    trial = "import sys; sys.path.insert(0, sys.argv[1]); import pyverbs.qp"
    _run("pyverbs was built, but does not load", sys.executable, "-c", trial, home)


def _run(complaint: str, *command: str | Path) -> str:
    """Run a command, and return its output. If it fails, show the end of that and raise `complaint`."""
    done = subprocess.run(
        command, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        print(*map(plain, done.stdout.splitlines()[-30:]), sep="\n", file=sys.stderr)
        raise Failure(complaint)
    return done.stdout
