"""Under `--mpi4py`, refuses extensions that link a real MPI: each rank would have a world of its own there.

Such a package need not import mpi4py, so this runs as Python starts.
"""

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType

_create_module = ExtensionFileLoader.create_module
_looking = False


def _links_mpi(path: str) -> bool:
    global _looking
    with open("/proc/self/maps", "rb") as maps:
        if _looking or b"/libmpi" not in maps.read():
            return False
    _looking = True  # ctypes is an extension too
    try:
        import ctypes

        return hasattr(ctypes.CDLL(path), "MPI_Init")
    finally:
        _looking = False


def _create_unless_mpi(self: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
    module = _create_module(self, spec)
    if _links_mpi(self.path):
        raise ImportError(
            f"{spec.name} links a real MPI library, which cannot share a job with `--mpi4py`. Leave that "
            "option out, and the real library runs on the fabric: `fabricctl run` for MPICH, or "
            "`fabricctl exec mpiexec` for any. See docs/guide/mpi.md",
            name=spec.name,
        )
    return module


def _run_hidden_namesake() -> None:
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = PathFinder.find_spec(__name__, later)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    ExtensionFileLoader.create_module = _create_unless_mpi  # type: ignore[method-assign]
    _run_hidden_namesake()
