"""Learns the code of the `SystemExit` that ends the program, which Python tells no hook.

Wrapping `sys.exit` would miss `raise SystemExit(3)`, and could not tell whether the exception was caught. But
when one goes uncaught, the interpreter reads its `code` from outside any frame. So that attribute is watched.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any, NoReturn


def on_system_exit(callback: Callable[[object], None]) -> None:
    """`callback` gets the code, before the hooks of `atexit` run."""
    (attributes,) = gc.get_referents(SystemExit.__dict__)  # the dict behind the read-only view
    slot = attributes["code"]

    def read(ending: SystemExit) -> object:
        code: object = slot.__get__(ending)
        if sys._getframe().f_back is None:
            callback(code)
        return code

    attributes["code"] = property(read, slot.__set__, slot.__delete__, slot.__doc__)
    sys._clear_type_cache()
    if sys.version_info < (3, 12):
        _make_exit_raise_an_instance()


def _make_exit_raise_an_instance() -> None:
    """Python 3.11 makes the exception of `sys.exit` only once something catches it."""
    bare = sys.exit

    @functools.wraps(bare)
    def exit(status: Any = None, /) -> NoReturn:
        try:
            bare(status)
        except SystemExit:
            raise

    for module in (sys, sys.modules.get("__main__")):
        if getattr(module, "exit", None) is bare:
            vars(module)["exit"] = exit
