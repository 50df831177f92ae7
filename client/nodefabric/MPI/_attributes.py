"""Attributes that a program caches on communicators and datatypes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from nodefabric.MPI._constants import KEYVAL_INVALID
from nodefabric.MPI._error_classes import ERR_KEYVAL
from nodefabric.MPI._errors import Error, call_back
from nodefabric.MPI._handles import Handle

Callback = Callable[[Any, int, Any], Any]


class Key(NamedTuple):
    kind: str
    copy: Callback | bool | None
    delete: Callback | None


class HasAttributes(Protocol):
    attributes: dict[int, tuple[Key, Any]]


State = TypeVar("State", bound=HasAttributes)

_keys: dict[int, Key] = {}
_numbers = itertools.count(64)  # above the predefined keys


class Attributed(Handle[State]):
    """A handle that holds attributes. An attribute keeps its callbacks after its key is freed."""

    @classmethod
    def Create_keyval(
        cls, copy_fn: Callback | bool | None = None, delete_fn: Callback | None = None, nopython: bool = False
    ) -> int:
        keyval = next(_numbers)
        _keys[keyval] = Key(cls._kind, copy_fn, delete_fn)
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        cls._key(keyval)
        del _keys[keyval]
        return KEYVAL_INVALID

    @classmethod
    def _key(cls, keyval: int) -> Key:
        key = _keys.get(keyval)
        if key is None or key.kind != cls._kind:
            raise Error(ERR_KEYVAL, f"{keyval} is not a key for a {cls._kind}; make one with Create_keyval()")
        return key

    def Get_attr(self, keyval: int) -> Any:
        if keyval in self._live.attributes:
            return self._live.attributes[keyval][1]
        self._key(keyval)
        return None

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        key = self._key(keyval)
        self.Delete_attr(keyval)
        self._live.attributes[keyval] = key, attrval

    def Delete_attr(self, keyval: int) -> None:
        if keyval not in self._live.attributes:
            self._key(keyval)
            return
        key, value = self._live.attributes.pop(keyval)
        if key.delete:
            call_back(key.delete, self, keyval, value)

    def _copy_attributes(self, twin: Self) -> Self:
        for keyval, (key, value) in list(self._live.attributes.items()):
            if callable(key.copy):
                value = call_back(key.copy, self, keyval, value)
            if key.copy and value is not NotImplemented:
                twin._live.attributes[keyval] = key, value
        return twin

    def _delete_attributes(self) -> None:
        while self._live.attributes:
            self.Delete_attr(next(reversed(self._live.attributes)))
