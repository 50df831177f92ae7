"""`Info`: hints, as pairs of strings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from nodefabric.MPI._constants import MAX_INFO_KEY, MAX_INFO_VAL
from nodefabric.MPI._error_classes import ERR_ARG, ERR_INFO, ERR_INFO_KEY, ERR_INFO_NOKEY, ERR_INFO_VALUE
from nodefabric.MPI._errors import Error
from nodefabric.MPI._handles import Handle

Items: TypeAlias = "Info | Mapping[str, str] | Iterable[tuple[str, str]]"


class Info(Handle[dict[str, str]]):
    """Hints, which also behave as a dict. A null handle is then an empty dict that cannot be changed."""

    _kind, _error_class = "info object", ERR_INFO

    @classmethod
    def Create(cls, items: Items | None = None) -> Self:
        info = cls._of({})
        info.update(() if items is None else items)
        return info

    @classmethod
    def Create_env(cls, args: Sequence[str] | None = None) -> Self:
        return cls.Create(INFO_ENV)

    def Dup(self) -> Self:
        return self._of(dict(self._live))

    def Get(self, key: str) -> str | None:
        return self._live.get(key)

    def Set(self, key: str, value: str) -> None:
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"an info object holds strings, not {key!r}: {value!r}")
        if not 0 < len(key) < MAX_INFO_KEY:
            raise Error(ERR_INFO_KEY, f"a key has 1 to {MAX_INFO_KEY - 1} characters, not {len(key)}")
        if len(value) >= MAX_INFO_VAL:
            raise Error(ERR_INFO_VALUE, f"a value has under {MAX_INFO_VAL} characters, not {len(value)}")
        self._live[key] = value

    def Delete(self, key: str) -> None:
        if self._live.pop(key, None) is None:
            raise Error(ERR_INFO_NOKEY, f"there is no key {key!r}")

    def Get_nkeys(self) -> int:
        return len(self._live)

    def Get_nthkey(self, n: int) -> str:
        if not 0 <= n < len(self._live):
            raise Error(ERR_ARG, f"there is no key number {n} among {len(self)}")
        return self.keys()[n]

    @property
    def _pairs(self) -> dict[str, str]:
        return self._state or {}

    def __len__(self) -> int:
        return len(self._pairs)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> str:
        return self._pairs[key]

    def __setitem__(self, key: str, value: str) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        del self._pairs[key]

    def get(self, key: str, default: str | None = None) -> str | None:
        return self._pairs.get(key, default)

    def keys(self) -> list[str]:
        return list(self._pairs)

    def values(self) -> list[str]:
        return list(self._pairs.values())

    def items(self) -> list[tuple[str, str]]:
        return list(self._pairs.items())

    def update(self, items: Items = (), **kwds: str) -> None:
        if not self:
            raise KeyError("a null info object holds no keys; make one with Info.Create()")
        for key, value in dict(items, **kwds).items():
            self.Set(key, value)

    def pop(self, key: str, *default: str) -> str:
        return self._pairs.pop(key, *default)

    def popitem(self) -> tuple[str, str]:
        return self._pairs.popitem()

    def copy(self) -> Self:
        return self.Dup() if self else self._of(None)

    def clear(self) -> None:
        self._pairs.clear()

    def _pickled_form(self) -> tuple[Any, ...]:
        return type(self).Create, (self.items(),)


INFO_NULL = Info._define("INFO_NULL", None)
INFO_ENV = Info._define("INFO_ENV", {})
