"""The parts of MPI that do not exist here. Their names are defined, so that a call can say so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from nodefabric.MPI._error_classes import ERR_FILE, ERR_SESSION, ERR_WIN
from nodefabric.MPI._handles import Handle

DYNAMIC = "ports or name service"
SPAWNING = "spawning"
FAULT_TOLERANCE = "fault tolerance extensions"
NEWER = "sessions, partitioned messages or non-blocking flushes of MPI 4"
POOLS = "A pool needs none under `fabricctl run -n N --mpi4py python -m mpi4py.futures PROGRAM`. "


def unsupported(feature: str, advice: str = "") -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"nodefabric.MPI has no {feature}. {advice}To run the real mpi4py on the fabric's libfabric "
            "provider, install MPICH or Open MPI and use `fabricctl exec mpiexec -n N python PROGRAM`; "
            "see docs/guide/mpi.md"
        )

    return refuse


class _Refusing(type):
    """Makes every upper-case method of a class and of its instances refuse."""

    _feature: str

    def __getattr__(cls, name: str) -> Any:
        if not name[:1].isupper():
            raise AttributeError(name)
        return unsupported(cls._feature)


class _Absent(Handle[None], metaclass=_Refusing):
    _feature: ClassVar[str]

    def __getattr__(self, name: str) -> Any:
        return getattr(type(self), name)


class Win(_Absent):
    _kind, _error_class, _feature = "window", ERR_WIN, "one-sided windows"


class File(_Absent):
    _kind, _error_class, _feature = "file", ERR_FILE, "MPI-IO"


class Session(_Absent):
    _kind, _error_class, _feature = "session", ERR_SESSION, NEWER


WIN_NULL = Win._define("WIN_NULL", None)
FILE_NULL = File._define("FILE_NULL", None)
SESSION_NULL = Session._define("SESSION_NULL", None)

Open_port = Close_port = Publish_name = Unpublish_name = Lookup_name = unsupported(DYNAMIC)
Register_datarep = unsupported(File._feature)
Iflush_buffer = Get_hw_resource_info = unsupported(NEWER)
