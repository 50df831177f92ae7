"""`Op`: the predefined reductions and the program's own, on buffers and on objects."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

from fabric_core.native.memory import Memory, zeroed
from nodefabric._collectives.numeric import OPERATIONS, numeric
from nodefabric._collectives.schedule import Reduction
from nodefabric.MPI._buffer import buffer
from nodefabric.MPI._data import Data
from nodefabric.MPI._datatype import Datatype
from nodefabric.MPI._error_classes import ERR_OP
from nodefabric.MPI._errors import Error
from nodefabric.MPI._handles import Handle
from nodefabric.MPI._specs import Spec
from nodefabric.MPI._typemap import Typemap


class Operator(NamedTuple):
    name: str  # empty for a user-defined operation
    function: Callable[..., Any]
    commutative: bool = True


class Op(Handle[Operator]):
    """A reduction operation. Calling it with two objects combines them."""

    _kind, _error_class = "reduction operation", ERR_OP

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Self:
        """`function(left, right, datatype)` leaves its result in `right`. Objects have no datatype."""
        return cls._of(Operator("", function, bool(commute)))

    def __call__(self, x: Any, y: Any) -> Any:
        if not self:
            raise ValueError("a null operation cannot be called")
        name, function, _ = self._live
        return function(x, y) if name else function(x, y, None)

    def Is_commutative(self) -> bool:
        return self._live.commutative

    is_commutative = property(Is_commutative)

    @property
    def is_predefined(self) -> bool:
        return self._constant is not None

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        left, right = Spec(inbuf, False).data(1), Spec(inoutbuf, True).data(1)
        check_alike(left, right, right.count)  # first: the wrong datatype is often why a buffer is too small
        left.check_bounds()
        right.check_bounds()
        right.finish_receive(self._on(right.typemap).combine(left.packed(), right.packed()))

    def _on(self, typemap: Typemap) -> Reduction:
        """This operation on packed items of a datatype."""
        name, function, commutative = self._live
        if not name:
            return _user_defined(function, commutative, typemap)
        if typemap.unit is None:
            raise Error(ERR_OP, f"MPI.{name} needs a datatype that is made of one predefined type")
        return _predefined(name, typemap.unit)

    def _pickled_form(self) -> tuple[Any, ...]:
        return type(self).Create, self._live[1:]


def check_alike(source: Data, target: Data, count: int) -> None:
    """Raise unless a reduction's buffers have the same datatype, and its source has `count` items."""
    ours, theirs = source.typemap, target.typemap
    if ours is not theirs and not (ours.code and ours.code == theirs.code):
        raise ValueError(
            f"the buffers differ in datatype: {ours.name or 'derived'} and {theirs.name or 'derived'}"
        )
    if source.count != count:
        raise ValueError(f"a reduction's send buffer has {source.count} items where {count} are needed")


@cache
def _predefined(name: str, unit: Typemap) -> Reduction:
    if name in ("MAXLOC", "MINLOC") and unit.parts:
        return _locating(operator.gt if name == "MAXLOC" else operator.lt, unit)
    kinds = OPERATIONS[name.lower()][1] if name.lower() in OPERATIONS else ""
    if unit.parts or unit.code[0] not in kinds:
        raise Error(ERR_OP, f"MPI.{name} is not defined for {unit.name}")
    return numeric(name.lower(), unit.code)


def _locating(beats: Callable[[Any, Any], Any], pair: Typemap) -> Reduction:
    """MAXLOC or MINLOC. Of equal values, the lower index wins."""
    import numpy

    record = numpy.dtype([("value", pair.parts[0][1].code), ("index", "i4")])

    def combine(left: Memory, right: Memory) -> Memory:
        ours, theirs = numpy.frombuffer(memoryview(left), record), numpy.frombuffer(memoryview(right), record)
        tied = (ours["value"] == theirs["value"]) & (ours["index"] < theirs["index"])
        numpy.copyto(theirs, ours, where=beats(ours["value"], theirs["value"]) | tied)
        return right

    return Reduction(combine, pair.size, commutative=True)


def _user_defined(function: Callable[..., Any], commutative: bool, typemap: Typemap) -> Reduction:
    """The program's function sees items laid out as in its own buffers, gaps and all."""

    def laid_out(packed: Memory) -> tuple[buffer, Data | None]:
        if typemap.is_contiguous(2) and typemap.true_lb == 0:
            return buffer(packed), None
        count = packed.size // typemap.size
        before, after = max(-typemap.true_lb, 0), max(typemap.true_ub - typemap.extent, 0)
        size = count * max(typemap.extent, 0)
        items = buffer(zeroed(before + size + after))
        data = Data(items, before, count, typemap).check_bounds()
        data.unpack(packed)
        return items[before : before + size], data

    def combine(left: Memory, right: Memory) -> Memory:
        if right.size:
            result, data = laid_out(right)
            function(laid_out(left)[0], result, Datatype._of(typemap))
            if data is not None:
                right.copy(0, data.packed(), 0, right.size)
        return right

    return Reduction(combine, max(typemap.size, 1), commutative)


def _located(beats: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def choose(x: Any, y: Any) -> tuple[Any, Any]:
        value, location = y if beats(y[0], x[0]) or (not beats(x[0], y[0]) and y[1] < x[1]) else x
        return value, location

    return choose


def _define(name: str, function: Callable[[Any, Any], Any], commutative: bool = True) -> Op:
    return Op._define(name, Operator(name, function, commutative))


OP_NULL = Op._define("OP_NULL", None)
MAX = _define("MAX", max)
MIN = _define("MIN", min)
SUM = _define("SUM", operator.add)
PROD = _define("PROD", operator.mul)
LAND = _define("LAND", lambda x, y: bool(x) and bool(y))
LOR = _define("LOR", lambda x, y: bool(x) or bool(y))
LXOR = _define("LXOR", lambda x, y: bool(x) != bool(y))
BAND = _define("BAND", operator.and_)
BOR = _define("BOR", operator.or_)
BXOR = _define("BXOR", operator.xor)
MAXLOC = _define("MAXLOC", _located(operator.gt))
MINLOC = _define("MINLOC", _located(operator.lt))
REPLACE = _define("REPLACE", lambda x, y: y, commutative=False)
NO_OP = _define("NO_OP", lambda x, y: x, commutative=False)
