"""Stands in for mpi4py. `mpi4py.MPI` is `nodefabric.MPI`, and mpi4py's own Python modules run on that."""

import sys

from . import _installed

__path__ += _installed.FOLDERS  # after our folder, so that the real `mpi4py.MPI` is never loaded

__version__ = "4.1.0"  # of the interface
__all__ = ["MPI"]


class Rc:
    """Options that take effect when `mpi4py.MPI` is first imported."""

    initialize = True
    threads = True
    thread_level = "multiple"
    errors = "exception"
    # Accepted, but nothing here needs them.
    finalize = None
    fast_reduce = True
    recv_mprobe = True
    irecv_bufsz = 32768

    def __init__(self, **options: object) -> None:
        self(**options)

    def __call__(self, **options: object) -> None:
        for name, value in options.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        if not hasattr(self, name):
            raise TypeError(f"mpi4py.rc has no option {name!r}")
        super().__setattr__(name, value)


rc = sys.modules[f"{__name__}.rc"] = Rc()  # type: ignore[assignment]


def get_config() -> dict[str, str]:
    """There is no MPI compiler or library to name."""
    return {}


def get_include() -> str:
    raise NotImplementedError(
        "nodefabric's mpi4py has no C interface, so extensions cannot be built against it"
    )
