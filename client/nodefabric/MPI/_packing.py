"""`Pack` and `Unpack`, in this machine's representation and in "external32"."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fabric_core.native.memory import Memory, borrow
from nodefabric.MPI._data import Data
from nodefabric.MPI._error_classes import ERR_ARG, ERR_CONVERSION, ERR_TRUNCATE, ERR_UNSUPPORTED_DATAREP
from nodefabric.MPI._errors import Error
from nodefabric.MPI._specs import region_of
from nodefabric.MPI._typemap import Typemap

# external32 is big-endian, and makes these narrower than they are in memory.
_NARROWED = {"MPI_LONG": "i4", "MPI_UNSIGNED_LONG": "u4", "MPI_WCHAR": "u2"}
_QUAD_BIAS, _QUAD_FRACTION = 16383, 112


def window(exporter: object, position: int, size: int, writable: bool) -> Memory:
    """`size` bytes of a pack buffer, from `position` on."""
    region = region_of(exporter[0] if isinstance(exporter, list | tuple) else exporter, writable, False)
    if position < 0:
        raise Error(ERR_ARG, f"the position {position} is negative")
    if position + size > region.nbytes:
        raise Error(ERR_TRUNCATE, f"{size} bytes at position {position} overrun a buffer of {region.nbytes}")
    return region.span(region.address + position, size)


def external_size(datarep: str, typemap: Typemap, count: int) -> int:
    if datarep != "external32":
        raise Error(ERR_UNSUPPORTED_DATAREP, f'the only representation is "external32", not {datarep!r}')
    if not typemap.parts:
        return count * (int(_external_code(typemap)[1:]) if typemap.size else 0)
    return count * sum(external_size(datarep, part, repeats) for repeats, part in typemap.parts)


def to_external(data: Data) -> bytes:
    import numpy

    packed, offset, parts = memoryview(data.packed()), 0, []
    for count, element in _runs(data.typemap, data.count):
        values = numpy.frombuffer(packed, element.code, count, offset)
        offset += values.nbytes
        if element.char in "gG":
            parts += [_to_quad(value) for value in values.view("g")]
            continue
        converted = values.astype(">" + _external_code(element))
        if converted.itemsize < values.itemsize and (converted != values).any():
            raise Error(
                ERR_CONVERSION,
                f"external32 holds {element.name} in {converted.itemsize} bytes; a value is too large",
            )
        parts.append(converted.tobytes())
    return b"".join(parts)


def from_external(external: Memory, data: Data) -> None:
    import numpy

    offset, parts = 0, []
    for count, element in _runs(data.typemap, data.count):
        raw = external.read(offset, count * int(_external_code(element)[1:]))
        offset += len(raw)
        if element.char in "gG":
            values = numpy.array([_from_quad(raw[at : at + 16]) for at in range(0, len(raw), 16)], "g")
        else:
            values = numpy.frombuffer(raw, ">" + _external_code(element)).astype(element.code)
        parts.append(values.tobytes())
    data.unpack(borrow(b"".join(parts)))


def _external_code(element: Typemap) -> str:
    return _NARROWED.get(element.name, element.code)


def _runs(typemap: Typemap, count: int) -> Iterator[tuple[int, Typemap]]:
    """The type signature of `count` items, as runs of one basic type."""
    if typemap.unit is not None and not typemap.unit.parts:
        yield count * typemap.elements, typemap.unit
        return
    for _ in range(count):
        for repeats, part in typemap.parts:
            yield from _runs(part, repeats)


def _to_quad(value: Any) -> bytes:
    """A long double as an IEEE quadruple, which is at least as wide on every machine."""
    import numpy

    if not numpy.isfinite(value):
        bits = 0x7FFF << _QUAD_FRACTION | int(numpy.isnan(value)) << _QUAD_FRACTION - 1
    else:
        exponent = max(int(numpy.frexp(value)[1]) - 1, 1 - _QUAD_BIAS) if value else 1 - _QUAD_BIAS
        # The leading 1 of a normal number carries into the exponent's field.
        bits = (exponent + _QUAD_BIAS - 1 << _QUAD_FRACTION) + int(
            numpy.ldexp(abs(value), _QUAD_FRACTION - exponent)
        )
    return (int(numpy.signbit(value)) << 127 | bits).to_bytes(16)


def _from_quad(raw: bytes) -> Any:
    import numpy

    field, fraction = divmod(int.from_bytes(raw) & ~(1 << 127), 1 << _QUAD_FRACTION)
    if field == 0x7FFF:
        value = numpy.longdouble("nan" if fraction else "inf")
    else:
        significand = numpy.longdouble(fraction | bool(field) << _QUAD_FRACTION)
        value = numpy.ldexp(significand, max(field, 1) - _QUAD_BIAS - _QUAD_FRACTION)
    return -value if raw[0] >> 7 else value
