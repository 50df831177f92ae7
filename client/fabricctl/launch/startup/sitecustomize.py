"""Refuses a real mpi4py with no library that understands `fabricctl run`: each rank would run alone.

This runs in whichever Python the job starts, so it imports nothing of nodefabric.
"""

import os
import sys
from importlib.machinery import PathFinder
from typing import Any, NoReturn

SIZE = os.environ.get("FABRIC_SIZE", "1")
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
INNER_LAUNCHERS = ("PMIX_RANK", "MPI_LOCALNRANKS")  # `run` passes on neither


class _Guard:
    """Has the other finders find mpi4py, and checks it as it loads."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("mpi4py", "mpi4py.MPI"):
            return None
        finders = [
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        ]
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        except RuntimeError as error:  # its wheel has a finder that looks for the library
            _refuse(f"{error}\n{NO_LIBRARY}")
        if spec and name == "mpi4py.MPI":
            _check_on_loading(spec.loader)
        elif not spec and name == "mpi4py" and os.environ.get("FABRIC_RANK") == "0":
            print(ABSENT, file=sys.stderr)  # many programs catch the ImportError, and run serially
        return spec


def _check_on_loading(loader: Any) -> None:
    execute = loader.exec_module

    def exec_module(mpi: Any) -> None:
        if not _is_open_mpi():
            execute(mpi)
            # Ours, if it is on the path, has put itself in the module's place.
            if not hasattr(mpi, "COMM_WORLD") or not mpi.Is_initialized() or mpi.COMM_WORLD.Get_size() > 1:
                return
        _refuse(ALONE.format(SIZE))

    loader.exec_module = exec_module


def _refuse(reason: str) -> NoReturn:
    """With no exception, which a program for which MPI is optional would catch."""
    os.write(2, f"{reason}\n".encode())
    os._exit(1)


def _is_open_mpi() -> bool:
    """Known before `MPI_Init`, which the program may put off."""
    with open("/proc/self/maps", "rb") as maps:
        return b"/libopen-pal" in maps.read()


def _run_hidden_namesake() -> None:
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = PathFinder.find_spec(__name__, later)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    if SIZE != "1" and not any(name in os.environ for name in INNER_LAUNCHERS):
        sys.meta_path.insert(0, _Guard())
    _run_hidden_namesake()
