"""The mpi4py that is installed, which this folder hides. Only its Python modules are used."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from typing import Any


def _folders() -> list[str]:
    shim = os.path.realpath(os.path.join(__file__, "../.."))
    spec = PathFinder.find_spec("mpi4py", [entry for entry in sys.path if os.path.realpath(entry) != shim])
    return list(spec.submodule_search_locations or ()) if spec and spec.origin else []


def _missing(name: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"{name} needs mpi4py's own Python modules: pip install 'nodefabric[mpi4py]'", name=name
    )


class _Explainer:
    """If mpi4py is not installed, this last finder makes importing its modules say what to install."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name.startswith("mpi4py."):
            raise _missing(name)


def load(name: str) -> Any:
    """Load a private copy of the installed mpi4py's module, for our module of that name to build on."""
    packages = name.split(".")[1:-1]
    spec = PathFinder.find_spec(name, [os.path.join(folder, *packages) for folder in FOLDERS])
    if spec is None or spec.loader is None:
        raise _missing(name)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


if not (FOLDERS := _folders()):
    sys.meta_path.append(_Explainer())
