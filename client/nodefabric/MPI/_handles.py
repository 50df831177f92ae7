"""What all of MPI's objects have in common: each is a handle to some state, or null."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, Self, TypeVar

from nodefabric.MPI._error_classes import ERR_ARG
from nodefabric.MPI._errors import Error
from nodefabric.MPI._raw import HandleBase

State = TypeVar("State")

_constants: dict[str, Handle[Any]] = {}
_names: dict[tuple[str, int], str] = {}  # of constants, by kind and identity of state
_numbered: dict[int, Handle[Any]] = {}  # the handles that `toint` has numbered


class Handle(HandleBase, Generic[State]):
    """`Handle()` is null, and `Handle(other)` refers to the same thing as `other`."""

    _kind: ClassVar[str]  # names the handle in errors; only handles of one kind can be equal
    _error_class: ClassVar[int]
    _state: State | None

    def __new__(cls, other: Handle[State] | None = None, /, *args: object, **kwargs: object) -> Self:
        self = HandleBase.__new__(cls)
        if other is not None:
            if not (isinstance(other, Handle) and other._kind == cls._kind):
                raise TypeError(f"expected a {cls._kind}, not {type(other).__name__}")
            if other._state is not None and not cls._admits(other._state):
                raise TypeError(f"this {cls._kind} is not a {cls.__name__}")
            self._state = other._state
        return self

    @classmethod
    def _admits(cls, state: State) -> bool:
        return True

    @classmethod
    def _of(cls, state: State | None) -> Self:
        self = cls.__new__(cls)
        self._state = state
        return self

    @classmethod
    def _define(cls, name: str, state: State | None) -> Self:
        """Make the constant `MPI.<name>`."""
        self = _constants[name] = cls._of(state)
        _names.setdefault((cls._kind, id(state)), name)
        return self

    @property
    def _live(self) -> State:
        if self._state is None:
            raise Error(self._error_class, f"the {self._kind} is null: it was freed, or never made")
        return self._state

    @property
    def _constant(self) -> str | None:
        """The name of the constant that this equals."""
        return _names.get((self._kind, id(self._state)))

    def _let_go(self) -> None:
        """Become null, unless this is the very object that a constant names."""
        _numbered.pop(id(self._state), None)
        if _constants.get(self._constant or "") is not self:
            self._state = None

    def _check_freeable(self) -> State:
        state = self._live
        if self._constant:
            raise Error(self._error_class, f"MPI.{self._constant} is predefined and cannot be freed")
        return state

    def Free(self) -> None:
        self._check_freeable()
        self._let_go()

    def free(self) -> None:
        """`Free`, but a null or predefined handle is no error."""
        if self._state is None or self._constant:
            self._let_go()
        else:
            self.Free()

    def __bool__(self) -> bool:
        return self._state is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Handle):
            return NotImplemented
        return self._state is other._state and self._kind == other._kind

    def __repr__(self) -> str:
        return (
            f"MPI.{self._constant}" if self._constant else f"<MPI.{type(self).__name__} {id(self._state):#x}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if (name := self._constant) is None:
            return self._pickled_form()
        return (_constant_named, (name,)) if _constants[name] is self else (type(self), (_constants[name],))

    def _pickled_form(self) -> tuple[Any, ...]:
        """What `__reduce__` returns for a handle that is no constant."""
        raise ValueError(f"cannot pickle a {self._kind}: it means nothing to another process")

    def toint(self) -> int:
        """A number for `fromint` in this process. No MPI library would know it."""
        if self._state is None:
            return 0
        _numbered.setdefault(id(self._state), self._of(self._state))
        return id(self._state)

    @classmethod
    def fromint(cls, arg: int, /) -> Self:
        if arg == 0:
            return cls()
        known = _numbered.get(arg)
        if known is None or known._kind != cls._kind:
            raise Error(ERR_ARG, f"{arg} is not the number of a live {cls._kind}")
        return type(known)(known) if isinstance(known, cls) else cls(known)

    handle = property(toint)
    py2f = toint
    f2py = fromhandle = fromint


def _constant_named(name: str) -> Handle[Any]:
    return _constants[name]
