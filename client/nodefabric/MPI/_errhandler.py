"""`Errhandler`: what happens to an error on a communicator before it is raised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nodefabric.MPI._error_classes import ERR_ERRHANDLER
from nodefabric.MPI._errors import Error
from nodefabric.MPI._handles import Handle
from nodefabric.MPI._session import session

Handler = Callable[[Any, Error], None]  # given the communicator's state


class Errhandler(Handle[Handler]):
    """By default errors are raised, as with `ERRORS_RETURN`."""

    _kind, _error_class = "error handler", ERR_ERRHANDLER

    def _check_freeable(self) -> Handler:
        return self._live  # programs free what `Get_errhandler` returns, even a predefined handler


def _fatal() -> Handler:
    return lambda _, error: session.abort(error.error_class, f"rank {session.rank} failed with {error}")


ERRHANDLER_NULL = Errhandler._define("ERRHANDLER_NULL", None)
ERRORS_RETURN = Errhandler._define("ERRORS_RETURN", lambda _, error: None)
ERRORS_ARE_FATAL = Errhandler._define("ERRORS_ARE_FATAL", _fatal())
ERRORS_ABORT = Errhandler._define("ERRORS_ABORT", _fatal())
