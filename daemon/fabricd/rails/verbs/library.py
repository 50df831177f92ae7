"""Loads pyverbs, and holds all that differs between its versions or is missing from them."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Final, TypeVar

from fabricd.rails.base import RailDown

T = TypeVar("T")

MODULES: Final = ("addr", "cq", "device", "mr", "pd", "pyverbs_error", "qp", "srq", "wr")
NOT_INSTALLED: Final = "pyverbs is not installed for this Python (install the distribution's python3-pyverbs)"


def is_installed() -> bool:
    return importlib.util.find_spec("pyverbs") is not None


@functools.cache
def load() -> Any:
    """The classes and constants of pyverbs, in one namespace. Raises `RailDown`."""
    if not is_installed():
        raise RailDown(NOT_INSTALLED)
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        # The constants are in the first of these in version 59, and in the second in version 44.
        constants = "libibverbs_enums" if importlib.util.find_spec("pyverbs.libibverbs_enums") else "enums"
        modules = [importlib.import_module(f"pyverbs.{name}") for name in (constants, *MODULES)]
    except ImportError as error:
        raise RailDown(
            f"pyverbs does not load ({error}); it must match this Python and libibverbs"
        ) from error
    finally:
        root.handlers[:] = handlers  # importing it calls basicConfig
        root.setLevel(level)
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


@contextlib.contextmanager
def trying(action: str) -> Iterator[None]:
    """Turn a failed verb into `RailDown`."""
    try:
        yield
    except (load().PyverbsError, OSError) as error:
        raise RailDown(f"cannot {action}: {error}") from error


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
    """A work request, and the scatter element through which its buffer can be changed.

    Keep both for ever: pyverbs frees neither when it is dropped, and they share one allocation.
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
