"""Keeps a real MPI library from silently turning a job of N ranks into N jobs of one rank.

`fabricctl run` puts one of two folders first on `PYTHONPATH`, so that Python runs this file as it starts:

- With `--mpi4py`, this folder, which also holds our `mpi4py`. An extension that links a real MPI is refused.
- Otherwise `fabricctl/launch/startup`, whose `sitecustomize` runs this code under its own `__file__`. A real
  mpi4py is refused if its library does not understand the launcher.

The job may start any Python, so nothing of nodefabric is imported here.
"""

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

FOLDER = os.path.dirname(__file__)
SIZE = os.environ.get("FABRIC_SIZE", "1")
INNER_LAUNCHERS = ("PMIX_RANK", "MPI_LOCALNRANKS")  # set only by an mpiexec that the job itself has started

LINKS_MPI = (
    "{} links a real MPI library, which cannot share a job with `--mpi4py`. Leave that option out, and the "
    "real library runs on the fabric: `fabricctl run` for MPICH, or `fabricctl exec mpiexec` for any. See "
    "docs/guide/mpi.md"
)
ALONE = (
    "fabricctl: this mpi4py uses an MPI library that does not understand `fabricctl run`, so each of the {} "
    "ranks would run alone as rank 0 of 1. Add --mpi4py to `fabricctl run`, or use the library's own "
    "launcher: `fabricctl exec mpiexec`"
)
NO_LIBRARY = (
    "fabricctl: mpi4py finds no MPI library. To run without one, add --mpi4py to `fabricctl run`. To use "
    "MPICH, put its folder in LD_LIBRARY_PATH"
)
ABSENT = "fabricctl: this Python has no mpi4py. If the program needs it, add --mpi4py to `fabricctl run`"


def _is_loaded(library: bytes) -> bool:
    with open("/proc/self/maps", "rb") as maps:
        return b"/" + library in maps.read()


# With our mpi4py.

_checking = False


def _refuse_extensions_that_link_mpi() -> None:
    """Such a package need not import mpi4py, and Python has no hook that runs once an extension is loaded."""
    create = ExtensionFileLoader.create_module

    def create_module(self: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        module = create(self, spec)
        if _links_mpi(self.path):
            raise ImportError(LINKS_MPI.format(spec.name), name=spec.name)
        return module

    ExtensionFileLoader.create_module = create_module  # type: ignore[method-assign]


def _links_mpi(path: str) -> bool:
    global _checking
    if _checking or not _is_loaded(b"libmpi"):
        return False
    _checking = True  # importing ctypes loads an extension too
    try:
        import ctypes

        return hasattr(ctypes.CDLL(path), "MPI_Init")
    finally:
        _checking = False


# With a real mpi4py.


class _CheckingFinder:
    """Lets the other finders find mpi4py, and checks its `MPI` as that loads."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("mpi4py", "mpi4py.MPI"):
            return None
        finders = [
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        ]
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        except RuntimeError as error:  # mpi4py's wheel has a finder that looks for the MPI library
            _exit_with(f"{error}\n{NO_LIBRARY}")
        if spec and name == "mpi4py.MPI":
            _check_on_loading(spec.loader)
        elif not spec and name == "mpi4py" and os.environ.get("FABRIC_RANK") == "0":
            print(ABSENT, file=sys.stderr)  # many programs catch the ImportError, and run serially
        return spec


def _check_on_loading(loader: Any) -> None:
    execute = loader.exec_module

    def exec_module(mpi: Any) -> None:
        # Open MPI is recognised by its library, since the program may put off `MPI_Init`.
        if not _is_loaded(b"libopen-pal"):
            execute(mpi)
            # Our own `mpi4py.MPI` has no `COMM_WORLD`: it only replaces itself with `nodefabric.MPI`.
            if not hasattr(mpi, "COMM_WORLD") or not mpi.Is_initialized() or mpi.COMM_WORLD.Get_size() > 1:
                return
        _exit_with(ALONE.format(SIZE))

    loader.exec_module = exec_module


def _exit_with(reason: str) -> NoReturn:
    """An exception would not do: a program for which MPI is optional would catch it."""
    os.write(2, f"{reason}\n".encode())
    os._exit(1)


def _run_next_sitecustomize() -> None:
    """Python imports only the first on the path, so this file hides the user's or the system's."""
    spec = PathFinder.find_spec(__name__, sys.path[sys.path.index(FOLDER) + 1 :])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules[__name__] = hidden = module_from_spec(spec)
        spec.loader.exec_module(hidden)


if __name__ == "sitecustomize":
    if os.path.isdir(os.path.join(FOLDER, "mpi4py")):
        _refuse_extensions_that_link_mpi()
    elif SIZE != "1" and not any(name in os.environ for name in INNER_LAUNCHERS):
        sys.meta_path.insert(0, _CheckingFinder())
    _run_next_sitecustomize()
