"""`MPI.Exception`, and the error codes and strings that a program may add."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import total_ordering
from typing import Any

from nodefabric.MPI import _error_classes
from nodefabric.MPI._error_classes import ERR_ARG, ERR_LASTCODE, ERR_OTHER, ERR_UNKNOWN, SUCCESS

_strings: dict[int, str] = {
    code: f"MPI_{name}" for name, code in vars(_error_classes).items() if name.isupper()
}
_classes = {code: code for code in _strings}


@total_ordering
class Error(RuntimeError):
    """An MPI call failed. Programs know it as `MPI.Exception`; it compares as its error code."""

    def __init__(self, ierr: int = SUCCESS, detail: str = "", /) -> None:
        super().__init__(ierr, detail)
        self.error_code = ERR_UNKNOWN if ierr < SUCCESS else int(ierr)
        self._detail = detail

    def Get_error_code(self) -> int:
        return self.error_code

    def Get_error_class(self) -> int:
        return Get_error_class(self.error_code)

    def Get_error_string(self) -> str:
        return ": ".join(filter(None, (Get_error_string(self.error_code), self._detail)))

    error_class = property(Get_error_class)
    error_string = property(Get_error_string)
    __str__ = Get_error_string
    __int__ = Get_error_code

    def __repr__(self) -> str:
        return f"MPI.Exception({self.error_code})"

    def __bool__(self) -> bool:
        return self.error_code != SUCCESS

    def __hash__(self) -> int:
        return hash(self.error_code)

    def __eq__(self, other: object) -> bool:
        return self.error_code == other

    def __lt__(self, other: int | Error) -> bool:
        return self.error_code < int(other)


Error.__name__ = Error.__qualname__ = "Exception"
Error.__module__ = "nodefabric.MPI"


def call_back(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Call the program's own function. What it raises is printed, and fails the MPI call."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        import traceback

        traceback.print_exc(file=sys.stderr)
        code = error.error_code if isinstance(error, Error) else ERR_OTHER
        raise Error(code, f"a callback raised {error!r}") from error


def Get_error_class(errorcode: int) -> int:
    return _classes.get(errorcode, ERR_UNKNOWN)


def Get_error_string(errorcode: int) -> str:
    return _strings.get(errorcode, "" if errorcode in _classes else f"unknown error code {errorcode}")


def last_used_code() -> int:
    return max(_classes.values())


def Add_error_class() -> int:
    code = max(_classes) + 1
    _classes[code] = code
    return code


def Add_error_code(errorclass: int) -> int:
    if _classes.get(errorclass) != errorclass:
        raise Error(ERR_ARG, f"{errorclass} is not an error class")
    code = max(_classes) + 1
    _classes[code] = errorclass
    return code


def Add_error_string(errorcode: int, string: str) -> None:
    _strings[_added(errorcode)] = string


def Remove_error_string(errorcode: int) -> None:
    _strings.pop(_added(errorcode), None)


def Remove_error_code(errorcode: int) -> None:
    if _added(errorcode) in _strings or errorcode in (
        kind for code, kind in _classes.items() if code != kind
    ):
        raise Error(ERR_ARG, f"{errorcode} still has a string or codes of its own; remove those first")
    del _classes[errorcode]


def Remove_error_class(errorclass: int) -> None:
    Remove_error_code(errorclass)


def _added(code: int) -> int:
    if code <= ERR_LASTCODE or code not in _classes:
        raise Error(ERR_ARG, f"{code} is not an error code that this program has added")
    return code
