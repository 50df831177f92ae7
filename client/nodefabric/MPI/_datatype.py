"""`Datatype`: its constructors, its queries, and packing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from operator import index
from typing import Any, NamedTuple, Self

from nodefabric.MPI import _array_types, _constants, _packing
from nodefabric.MPI._attributes import Attributed
from nodefabric.MPI._basic_types import PREDEFINED, typemap_of
from nodefabric.MPI._constants import MAX_OBJECT_NAME, ORDER_C
from nodefabric.MPI._data import Data
from nodefabric.MPI._error_classes import ERR_ARG, ERR_COUNT, ERR_TYPE
from nodefabric.MPI._errors import Error
from nodefabric.MPI._specs import message
from nodefabric.MPI._typemap import Typemap, composed, repeated, resized

Numbers = Sequence[int]

_TYPE_CLASSES = {
    getattr(_constants, f"TYPECLASS_{name}"): name for name in ("INTEGER", "REAL", "COMPLEX", "LOGICAL")
}
# Decimal precision and exponent range of Fortran's kinds.
_F90_KINDS = {
    "F90_INTEGER": [(0, 2, "b"), (0, 4, "h"), (0, 9, "i"), (0, 18, "l")],
    "F90_REAL": [(6, 37, "f"), (15, 307, "d"), (18, 4931, "g")],
    "F90_COMPLEX": [(6, 37, "F"), (15, 307, "D"), (18, 4931, "G")],
}
# The arguments that `Get_contents` counts as addresses.
_IN_BYTES = {
    "HVECTOR": ["stride"],
    "HINDEXED": ["displacements"],
    "HINDEXED_BLOCK": ["displacements"],
    "STRUCT": ["displacements"],
    "RESIZED": ["lb", "extent"],
}


class ConstructorCall(NamedTuple):
    """The call that made a datatype."""

    combiner: str
    types: list[Typemap]
    arguments: dict[str, Any]


class Datatype(Attributed[Typemap]):
    """There is no limit on live datatypes. A freed one stays valid in the types and operations using it."""

    _kind, _error_class = "datatype", ERR_TYPE

    @classmethod
    def _made(cls, typemap: Typemap, combiner: str, types: list[Typemap], /, **arguments: Any) -> Self:
        typemap.constructor = ConstructorCall(combiner, types, arguments)
        return cls._of(typemap)

    def Dup(self) -> Self:
        return self._copy_attributes(self._made(_twin(self._live), "DUP", [self._live]))

    def Create_contiguous(self, count: int) -> Self:
        item, count = self._live, _count(count)
        return self._made(repeated(item, count, item.extent), "CONTIGUOUS", [item], count=count)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("VECTOR", count, blocklength, index(stride), self._live.extent)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("HVECTOR", count, blocklength, index(stride), 1)

    def _vector(self, combiner: str, count: int, blocklength: int, stride: int, unit: int) -> Self:
        item, count, blocklength = self._live, _count(count), _count(blocklength)
        typemap = repeated(repeated(item, blocklength, item.extent), count, stride * unit)
        return self._made(typemap, combiner, [item], count=count, blocklength=blocklength, stride=stride)

    def Create_indexed(self, blocklengths: Numbers, displacements: Numbers) -> Self:
        return self._indexed("INDEXED", self._live.extent, displacements, blocklengths=_counts(blocklengths))

    def Create_hindexed(self, blocklengths: Numbers, displacements: Numbers) -> Self:
        return self._indexed("HINDEXED", 1, displacements, blocklengths=_counts(blocklengths))

    def Create_indexed_block(self, blocklength: int, displacements: Numbers) -> Self:
        return self._indexed(
            "INDEXED_BLOCK", self._live.extent, displacements, blocklength=_count(blocklength)
        )

    def Create_hindexed_block(self, blocklength: int, displacements: Numbers) -> Self:
        return self._indexed("HINDEXED_BLOCK", 1, displacements, blocklength=_count(blocklength))

    def _indexed(self, combiner: str, unit: int, displacements: Numbers, **lengths: Any) -> Self:
        item, starts = self._live, _integers(displacements)
        counts = (
            lengths["blocklengths"] if "blocklengths" in lengths else [lengths["blocklength"]] * len(starts)
        )
        typemap = composed(_blocks(counts, [start * unit for start in starts], [item] * len(starts)))
        return self._made(typemap, combiner, [item], **lengths, displacements=starts)

    @classmethod
    def Create_struct(
        cls, blocklengths: Numbers, displacements: Numbers, datatypes: Sequence[Datatype]
    ) -> Self:
        counts, starts, parts = (
            _counts(blocklengths),
            _integers(displacements),
            [each._live for each in datatypes],
        )
        typemap = composed(_blocks(counts, starts, parts))
        return cls._made(typemap, "STRUCT", parts, blocklengths=counts, displacements=starts)

    def Create_subarray(
        self, sizes: Numbers, subsizes: Numbers, starts: Numbers, order: int = ORDER_C
    ) -> Self:
        arguments: dict[str, Any] = {"sizes": _integers(sizes), "subsizes": _integers(subsizes)}
        arguments |= {"starts": _integers(starts), "order": order}
        return self._made(
            _array_types.subarray(self._live, **arguments), "SUBARRAY", [self._live], **arguments
        )

    def Create_darray(
        self,
        size: int,
        rank: int,
        gsizes: Numbers,
        distribs: Numbers,
        dargs: Numbers,
        psizes: Numbers,
        order: int = ORDER_C,
    ) -> Self:
        arguments: dict[str, Any] = {"size": size, "rank": rank, "gsizes": _integers(gsizes)}
        arguments |= {"distribs": _integers(distribs), "dargs": _integers(dargs)}
        arguments |= {"psizes": _integers(psizes), "order": order}
        return self._made(
            _array_types.distributed(self._live, **arguments), "DARRAY", [self._live], **arguments
        )

    def Create_resized(self, lb: int, extent: int) -> Self:
        lb, extent = index(lb), index(extent)
        return self._made(resized(self._live, lb, extent), "RESIZED", [self._live], lb=lb, extent=extent)

    Create_dup, Resized = Dup, Create_resized

    @classmethod
    def Create_f90_integer(cls, r: int) -> Self:
        return cls._of(_f90("F90_INTEGER", r=r))

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Self:
        return cls._of(_f90("F90_REAL", p=p, r=r))

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Self:
        return cls._of(_f90("F90_COMPLEX", p=p, r=r))

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        if (typemap := PREDEFINED.get(f"{_TYPE_CLASSES.get(typeclass)}{size}")) is None:
            raise Error(ERR_ARG, f"no datatype of class {typeclass} has {size} bytes")
        return cls._of(typemap)

    @classmethod
    def Get_value_index(cls, value: Datatype, index: Datatype) -> Self:
        """The pair type for MINLOC and MAXLOC, or a null handle if there is none."""
        parts = value._live, index._live
        return cls._of(PREDEFINED.get(f"{value._constant}_INT") if parts[1] is PREDEFINED["INT"] else None)

    @classmethod
    def fromcode(cls, code: str) -> Self:
        try:
            return cls._of(typemap_of(code))
        except (KeyError, BufferError) as error:
            raise ValueError(*error.args) from None

    def Commit(self) -> Self:
        self._live.committed = True
        return self

    def Free(self) -> None:
        typemap = self._check_freeable()
        self._delete_attributes()
        typemap.committed = self.is_predefined  # other handles to it are stale from here on
        self._let_go()

    def Get_size(self) -> int:
        return self._live.size

    def Get_extent(self) -> tuple[int, int]:
        return self._live.lb, self._live.extent

    def Get_true_extent(self) -> tuple[int, int]:
        return self._live.true_lb, self._live.true_ub - self._live.true_lb

    def Get_name(self) -> str:
        return self._live.name if self else "MPI_DATATYPE_NULL"

    def Set_name(self, name: str) -> None:
        self._live.name = name[: MAX_OBJECT_NAME - 1]

    size = property(Get_size)
    name = property(Get_name, Set_name)
    lb = property(lambda self: self._live.lb)
    ub = property(lambda self: self._live.ub)
    extent = property(lambda self: self._live.extent)
    true_lb = property(lambda self: self._live.true_lb)
    true_ub = property(lambda self: self._live.true_ub)
    true_extent = property(lambda self: self.Get_true_extent()[1])

    def tocode(self) -> str:
        if self.typechar in ("", "V"):
            raise ValueError("only a basic datatype has a type code")
        return self.typechar

    @property
    def typechar(self) -> str:
        return self._live.char if self else ""

    @property
    def typestr(self) -> str:
        if not self:
            return ""
        return {"c": "S1", "U": "U1", "V": f"V{self.extent}"}.get(self.typechar, self._live.code)

    @property
    def _call(self) -> ConstructorCall:
        return (self._live.constructor if self else None) or ConstructorCall("NAMED", [], {})

    @property
    def combiner(self) -> int:
        return int(getattr(_constants, f"COMBINER_{self._call.combiner}"))

    @property
    def is_named(self) -> bool:
        return self._call.combiner == "NAMED"

    @property
    def is_predefined(self) -> bool:
        return self.is_named or self._call.combiner in _F90_KINDS

    def Get_envelope(self) -> tuple[int, int, int, int, int]:
        integers, addresses = _flattened(self._call)
        return len(integers), len(addresses), 0, len(self._call.types), self.combiner

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list[Datatype]]:
        if self.is_named:
            raise Error(ERR_TYPE, f"{self.name} is predefined, and was not made from other datatypes")
        return *_flattened(self._call), [], [_handle_for(part) for part in self._call.types]

    envelope = property(Get_envelope)
    contents = property(Get_contents)

    def decode(self) -> tuple[Datatype, str, dict[str, Any]]:
        """The datatype that this was made from, the constructor's name, and its arguments."""
        combiner, types, arguments = self._call
        arguments = {
            name: list(value) if isinstance(value, list) else value for name, value in arguments.items()
        }
        parts = [_handle_for(part) for part in types]
        if combiner == "STRUCT":
            return DATATYPE_NULL, combiner, arguments | {"datatypes": parts}
        return self if self.is_named else parts[0] if parts else DATATYPE_NULL, combiner, arguments

    def _pickled_form(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), *self.decode(), self._live.committed)

    def _items(self, spec: Any, writable: bool) -> Data:
        return message([spec[0] if isinstance(spec, list | tuple) else spec, self], writable)

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: object) -> int:
        packed = self._items(inbuf, False).packed()
        _packing.window(outbuf, position, packed.size, True).copy(0, packed, 0, packed.size)
        return position + packed.size

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: object) -> int:
        data = self._items(outbuf, True)
        data.unpack(_packing.window(inbuf, position, data.size, False))
        return position + data.size

    def Pack_size(self, count: int, comm: object) -> int:
        return _count(count) * self._live.size

    def Pack_external(self, datarep: str, inbuf: Any, outbuf: Any, position: int) -> int:
        data = self._items(inbuf, False)
        size = self.Pack_external_size(datarep, data.count)
        memoryview(_packing.window(outbuf, position, size, True))[:] = _packing.to_external(data)
        return position + size

    def Unpack_external(self, datarep: str, inbuf: Any, position: int, outbuf: Any) -> int:
        data = self._items(outbuf, True)
        size = self.Pack_external_size(datarep, data.count)
        _packing.from_external(_packing.window(inbuf, position, size, False), data)
        return position + size

    def Pack_external_size(self, datarep: str, count: int) -> int:
        return _packing.external_size(datarep, self._live, _count(count))


def _count(count: int) -> int:
    if count < 0:
        raise Error(ERR_COUNT, f"a count or block length cannot be {count}")
    return index(count)


def _counts(counts: Numbers) -> list[int]:
    return list(map(_count, counts))


def _integers(numbers: Numbers) -> list[int]:
    return list(map(index, numbers))


def _blocks(
    counts: list[int], offsets: list[int], parts: list[Typemap]
) -> Iterable[tuple[int, int, Typemap]]:
    if not len(counts) == len(offsets) == len(parts):
        raise ValueError("each block needs one length, one displacement and one datatype")
    return zip(counts, offsets, parts, strict=True)


def _twin(typemap: Typemap) -> Typemap:
    twin = repeated(typemap, 1, 0)
    twin.code, twin.char, twin.committed = typemap.code, typemap.char, typemap.committed
    return twin


def _handle_for(part: Typemap) -> Datatype:
    """A handle to a copy of `part`, so that freeing it leaves the program's original datatype valid."""
    datatype = Datatype._of(part)
    if not datatype.is_predefined:
        datatype._state = _twin(part)
        datatype._state.constructor = part.constructor
    return datatype


@cache
def _f90(combiner: str, **wanted: int) -> Typemap:
    for precision, exponents, char in _F90_KINDS[combiner]:
        if wanted.get("p", 0) <= precision and wanted["r"] <= exponents:
            typemap = _twin(typemap_of(char))
            typemap.constructor = ConstructorCall(combiner, [], wanted)
            return typemap
    raise Error(ERR_ARG, f"no datatype has the precision and range {wanted}")


def _flattened(constructor: ConstructorCall) -> tuple[list[int], list[int]]:
    """A constructor's integers and addresses in the standard's order, with the length of its lists."""
    integers: list[int] = []
    addresses: list[int] = []
    for name, value in constructor.arguments.items():
        target = addresses if name in _IN_BYTES.get(constructor.combiner, ()) else integers
        target += value if isinstance(value, list) else [value]
    if lists := [value for value in constructor.arguments.values() if isinstance(value, list)]:
        integers.insert(2 if constructor.combiner == "DARRAY" else 0, len(lists[0]))
    return integers, addresses


def _rebuilt(
    cls: type[Datatype], old: Datatype, combiner: str, arguments: dict[str, Any], committed: bool
) -> Datatype:
    datatype = cls(getattr(old, f"Create_{combiner.lower()}")(**arguments))
    return datatype.Commit() if committed else datatype


DATATYPE_NULL = Datatype._define("DATATYPE_NULL", None)
