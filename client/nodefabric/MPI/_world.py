"""`COMM_WORLD` and `COMM_SELF`, and the start and end of MPI in this process."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from types import TracebackType
from typing import Any, NoReturn

from fabric_core import release
from nodefabric.MPI import _constants
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._constants import SUBVERSION, THREAD_MULTIPLE, THREAD_SINGLE, VERSION
from nodefabric.MPI._errhandler import ERRORS_ARE_FATAL
from nodefabric.MPI._error_classes import ERR_OTHER, ERR_PROC_FAILED
from nodefabric.MPI._errors import Error
from nodefabric.MPI._info import INFO_ENV
from nodefabric.MPI._session import GRACE, session
from nodefabric.MPI._topology import Intracomm

WORLD_CONTEXT, SELF_CONTEXT = 8, 12

COMM_WORLD = Intracomm._define("COMM_WORLD", Communicator("MPI_COMM_WORLD"))
COMM_SELF = Intracomm._define("COMM_SELF", Communicator("MPI_COMM_SELF"))


def Init() -> None:
    Init_thread(THREAD_SINGLE)


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    """Every call is safe across threads, whatever level is asked for."""
    if session.initialized:
        raise Error(
            ERR_OTHER, "MPI is initialized already; set mpi4py.rc.initialize = False to do it yourself"
        )
    session.join()
    session.thread_level = required
    COMM_WORLD._live.open(list(range(len(session.contacts))), WORLD_CONTEXT, "MPI_COMM_WORLD")
    COMM_SELF._live.open([session.rank], SELF_CONTEXT, "MPI_COMM_SELF")
    INFO_ENV.update(maxprocs=str(COMM_WORLD.size), host=Get_processor_name())
    if _option("errors", "exception") in ("fatal", "abort", "default"):
        for comm in (COMM_WORLD, COMM_SELF):
            comm.Set_errhandler(ERRORS_ARE_FATAL)
    _end_job_on_uncaught_exception()
    return required


def Finalize() -> None:
    COMM_SELF._communicator  # noqa: B018 (raises unless MPI is running)
    _end_use()
    # In a `finally` block or an `atexit` hook, the rank may be failing. It must then not wait here for
    # receivers that will never come, so `_finalize_at_exit` closes the endpoint instead.
    exiting = not threading.main_thread().is_alive()
    if sys.exc_info()[1] is None and not exiting:
        session.leave()


def _end_use() -> None:
    """The attributes go first, since the program's callbacks that delete them may still call MPI."""
    COMM_SELF._delete_attributes()
    COMM_WORLD._delete_attributes()
    session.finalized = True


def start_as_configured() -> None:
    """What importing the package does, as `mpi4py.rc` directs."""
    # Also with `rc.finalize = False`: a rank that exits with no farewell counts as dead.
    atexit.register(_finalize_at_exit)
    if _option("initialize", True):
        level = _option("thread_level", "multiple") if _option("threads", True) else "single"
        if not hasattr(_constants, name := f"THREAD_{str(level).upper()}"):
            raise ValueError(
                f"mpi4py.rc.thread_level is {level!r}, not single, funneled, serialized or multiple"
            )
        Init_thread(getattr(_constants, name))


def _option(name: str, default: Any) -> Any:
    value = os.environ.get(f"MPI4PY_RC_{name.upper()}") or getattr(
        sys.modules.get("mpi4py.rc"), name, default
    )
    if isinstance(value, str):
        return False if value.lower() in ("0", "false", "no", "off") else value.lower()
    return value


def _is_running() -> bool:
    """A forked child inherits the hooks, but is no rank."""
    return session.initialized and not session.left and session.pid == os.getpid()


def _failure_is_fatal() -> bool:
    return _is_running() and not (sys.flags.inspect or hasattr(sys, "ps1"))


def _abort_for(kind: type[BaseException]) -> NoReturn:
    session.abort(130 if kind is KeyboardInterrupt else 1, f"rank {session.rank} raised {kind.__name__}")


def _died_of_exception() -> bool:
    """Test runners set `sys.last_traceback` too, but not to one that starts at the outermost frame."""
    traceback: TracebackType | None = getattr(sys, "last_traceback", None)
    return traceback is not None and traceback.tb_frame.f_back is None


def _finalize_at_exit() -> None:
    if _failure_is_fatal() and _died_of_exception():  # a library has replaced our hook
        _abort_for(sys.last_type or BaseException)
    if _is_running() and not session.finalized:
        _end_use()
    if _is_running():
        session.leave_at_exit()


def end_job_on_failing_exit(code: object) -> None:
    """Abort the job if the `code` of a `SystemExit` is a failure, as `python -m mpi4py` promises."""
    if code is None or code == 0 or not _is_running():
        return
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    session.abort(code, f"rank {session.rank} exited with status {code}")


def _end_job_on_uncaught_exception() -> None:
    previous, previous_for_threads = sys.excepthook, threading.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        fatal = _failure_is_fatal()
        if fatal and isinstance(error, Error) and error.error_class == ERR_PROC_FAILED:
            time.sleep(GRACE)  # let the launcher see the rank that failed first
        previous(kind, error, traceback)
        if fatal:
            _abort_for(kind)

    def thread_hook(ending: threading.ExceptHookArgs) -> None:
        previous_for_threads(ending)
        incidental = ending.exc_type is SystemExit or (ending.thread is not None and ending.thread.daemon)
        if not incidental and _failure_is_fatal():
            _abort_for(ending.exc_type)

    sys.excepthook, threading.excepthook = hook, thread_hook


def Is_initialized() -> bool:
    return session.initialized


def Is_finalized() -> bool:
    return session.finalized


def Query_thread() -> int:
    return session.thread_level


def Is_thread_main() -> bool:
    return threading.get_ident() == session.main_thread


def Get_processor_name() -> str:
    """The name of this rank's node."""
    return session.endpoint.address.partition("/")[0] if session.initialized else os.uname().nodename


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "nodefabric", tuple(map(int, release.VERSION.split(".")[:3]))


def Get_library_version() -> str:
    return f"nodefabric {release.VERSION}"


def Wtime() -> float:
    return time.perf_counter()


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Pcontrol(level: int) -> None:
    """Does nothing, since there is no profiling layer."""
