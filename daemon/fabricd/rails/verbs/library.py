"""Loads pyverbs, and holds all that differs between its versions or is missing from them."""

import contextlib
import enum
import errno
import functools
import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Final, TypeVar

from fabricd.rails.base import RailDown
from fabricd.rails.verbs import memlock

T = TypeVar("T")

MODULES: Final = ("addr", "cq", "device", "mr", "pd", "pyverbs_error", "qp", "srq", "wr")
BUILD: Final = "Install the distribution's python3-pyverbs, or run `fabricctl build-pyverbs`"
REBUILD: Final = "It must fit this Python and libibverbs: run `fabricctl build-pyverbs`"


def load() -> Any:
    """The classes and constants of pyverbs, in one namespace. Raises `RailDown`."""
    if isinstance(verbs := _import(), str):
        raise RailDown(f"{verbs}; then `fabricctl restart`")
    return verbs


@functools.cache
def _import() -> SimpleNamespace | str:
    """Return pyverbs' names, or why it does not load. Cached: compiled modules import only once."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        if importlib.util.find_spec("pyverbs") is None:
            return f"pyverbs is not installed for {sys.executable}. {BUILD}"
        constants = "libibverbs_enums" if importlib.util.find_spec("pyverbs.libibverbs_enums") else "enums"
        modules = [importlib.import_module(f"pyverbs.{name}") for name in (constants, *MODULES)]
    except Exception as error:
        return f"pyverbs does not load ({error}). {REBUILD}"
    finally:
        root.handlers[:] = handlers  # importing it calls basicConfig
        root.setLevel(level)
    names = {name: value for module in modules for name, value in vars(module).items()}
    # Since Cython 3.1, a constant is only a member of its enum. Plain numbers are also faster to combine.
    enums: list[Any] = [kind for kind in vars(modules[0]).values() if isinstance(kind, enum.EnumType)]
    numbers = {name: member.value for kind in enums for name, member in kind.__members__.items()}
    return SimpleNamespace(**names | numbers)


def explain(error: Exception) -> str:
    """Describe an exception from pyverbs, with a sentence on the fix if there is one."""
    if isinstance(error, RailDown):
        return str(error)
    if not isinstance(error, load().PyverbsError | OSError):
        return f"{error!r} from pyverbs. {REBUILD}"
    number = abs(getattr(error, "error_code", None) or getattr(error, "errno", None) or 0)
    if number == errno.ENOMEM:
        return f"{error}. {memlock.advice()}"
    return f"{error}. The device or its provider lacks that" if number == errno.EOPNOTSUPP else str(error)


@contextlib.contextmanager
def trying(action: str, fix: str = "") -> Iterator[None]:
    """Turn any failure into `RailDown`: pyverbs' releases differ in more ways than can be tested."""
    try:
        yield
    except RailDown:
        raise
    except Exception as error:
        cause = explain(error)
        advice = f". {fix}" if fix and cause == str(error) else ""
        raise RailDown(f"cannot {action}: {cause}{advice}") from error


def attempt(action: str, call: Callable[..., T], *arguments: object) -> T:
    """`trying` for compiled modules, which may not use `with`."""
    with trying(action):
        return call(*arguments)


def with_event_fd(make: Callable[[], T]) -> tuple[T, int]:
    """Make a context or a completion channel, and find the descriptor that pyverbs does not show."""
    before = _event_fds()
    made = make()
    (fd,) = _event_fds() - before
    os.set_blocking(fd, False)
    return made, fd


def _event_fds() -> set[int]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{name}") == "anon_inode:[infinibandevent]":
                found.add(int(name))
    return found


def send_request(following: Any) -> tuple[Any, Any]:
    """Return a work request, and the scatter element through which its buffer can be changed.

    Keep both for the life of the process: they share one allocation, which pyverbs never frees.
    """
    verbs = load()
    element = verbs.SGE(0, 0, 0)
    request = verbs.SendWR(num_sge=1, sg=[element], next_wr=following)
    request.close()  # frees its own copy of the element
    request.sg_list = element
    return request, element


def receive_request(ticket: int, address: int, length: int, key: int, following: Any) -> Any:
    """A work request that must be closed, exactly once."""
    verbs = load()
    element = verbs.SGE(address, length, key)
    request = verbs.RecvWR(ticket, 1, [element], following)
    element.close()
    return request
