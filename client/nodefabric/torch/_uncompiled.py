"""Keeps `torch.compile` out of the backend, as it is kept out of gloo's C++."""

from __future__ import annotations

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Class = TypeVar("Class", bound=type)


def uncompiled(cls: Class) -> Class:
    """Exclude the methods of `cls`, and all that they call, from compilation.

    `torch.compiler.disable` does the same, but imports the compiler, which takes seconds.
    """
    skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    for member in vars(cls).values():
        if isinstance(function := getattr(member, "fget", member), FunctionType):
            set_code_exec_strategy(function.__code__, skip)
    return cls
