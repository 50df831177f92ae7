"""Conversion between NumPy's dtypes and MPI's datatypes."""

from typing import Any

import numpy
from numpy.typing import DTypeLike

from nodefabric.MPI._constants import ORDER_C
from nodefabric.MPI._datatype import Datatype


def from_numpy_dtype(dtype: DTypeLike) -> Datatype:
    """A new datatype, which the caller commits and frees."""
    dtype = numpy.dtype(dtype)
    if dtype.hasobject or not dtype.isnative:
        raise ValueError(f"{dtype} holds objects or is not in this machine's byte order")
    if dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names or ()]
        parts = [from_numpy_dtype(field[0]) for field in fields]
        record = Datatype.Create_struct([1] * len(fields), [field[1] for field in fields], parts)
        return (
            record if record.Get_extent() == (0, dtype.itemsize) else record.Create_resized(0, dtype.itemsize)
        )
    if dtype.subdtype is not None:
        item, shape = dtype.subdtype
        if len(shape) == 1:
            return from_numpy_dtype(item).Create_contiguous(shape[0])
        return from_numpy_dtype(item).Create_subarray(shape, shape, [0] * len(shape))
    basic = Datatype.fromcode({"V": "B", "M": "q", "m": "q"}.get(dtype.char, dtype.char))
    return (
        basic.Dup() if basic.size == dtype.itemsize else basic.Create_contiguous(dtype.itemsize // basic.size)
    )


def to_numpy_dtype(datatype: Datatype) -> numpy.dtype[Any]:
    if datatype.typechar not in ("", "V"):
        return numpy.dtype(datatype.typestr if datatype.typechar in "cU" else datatype.typechar)
    old, combiner, arguments = datatype.decode()
    if combiner == "DUP":
        return to_numpy_dtype(old)
    if combiner == "CONTIGUOUS":
        return numpy.dtype((to_numpy_dtype(old), (arguments["count"],)))
    if combiner == "SUBARRAY" and arguments["sizes"] == arguments["subsizes"]:
        shape = arguments["sizes"][:: 1 if arguments["order"] == ORDER_C else -1]
        return numpy.dtype((to_numpy_dtype(old), tuple(shape)))
    if combiner == "RESIZED" and arguments["lb"] == 0:
        inner = to_numpy_dtype(old)
        fields = list(inner.fields.values()) if inner.fields else [(inner, 0)]
        return _record([field[0] for field in fields], [field[1] for field in fields], datatype.extent)
    if combiner == "STRUCT":
        items = zip(map(to_numpy_dtype, arguments["datatypes"]), arguments["blocklengths"], strict=True)
        formats = [item if count == 1 else (item, (count,)) for item, count in items]
        return _record(formats, arguments["displacements"], max(datatype.ub, datatype.true_ub))
    raise ValueError(f"a datatype made as {combiner} has no dtype")


def _record(formats: list[Any], offsets: list[int], itemsize: int) -> numpy.dtype[Any]:
    names = [f"f{number}" for number in range(len(formats))]
    return numpy.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
