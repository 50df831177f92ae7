"""Arrays in host memory that offer no Python buffer, but DLPack or the CUDA array interface."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from nodefabric.MPI._raw import Region, accessible

_CPU = 1
_COMPLEX = 5
_KINDS = {0: "i", 1: "u", 2: "f", _COMPLEX: "c", 6: "b"}
_HEADER = struct.Struct("IIPPQ")  # major, minor, context, deleter, flags
_TENSOR = struct.Struct("PiiiBBHPPQ")  # data, device (2), ndim, dtype (3), shape, strides, byte offset
_READ_ONLY = 1

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_content = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def adopt(region: Region, array: Any, writable: bool) -> None:
    """Point `region` at the array's memory."""
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        _from_dlpack(region, array)
    elif hasattr(array, "__cuda_array_interface__"):
        _from_interface(region, array)
    else:
        raise TypeError(
            f"a {type(array).__name__} is not a buffer. Upper-case calls take arrays, bytes or "
            "[buffer, count, datatype]; lower-case ones such as send() take any object"
        )
    if region.nbytes and not _ends_accessible(region, False):
        raise BufferError("the array is not in this process's memory; if it is a GPU's, copy it to the host")
    if writable and (region.readonly or (region.nbytes and not _ends_accessible(region, True))):
        raise BufferError("the array is read-only")


def _ends_accessible(region: Region, writable: bool) -> bool:
    first, last = region.address, region.address + region.nbytes - 1
    return first <= last and accessible(first, 1, writable) and accessible(last, 1, writable)


def _from_dlpack(region: Region, array: Any) -> None:
    device, _ = map(operator.index, array.__dlpack_device__())
    options = {} if device == _CPU else {"stream": -1}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = array.__dlpack__(**options)
    flags = 0
    if _is_capsule(capsule, b"dltensor_versioned"):
        start = _content(capsule, b"dltensor_versioned")
        major, _, _, _, flags = _HEADER.unpack(ctypes.string_at(start, _HEADER.size))
        if major != 1:
            raise BufferError(f"version {major} of DLPack is not known")
        start += _HEADER.size
    elif _is_capsule(capsule, b"dltensor"):
        start = _content(capsule, b"dltensor")
    else:
        raise BufferError("__dlpack__() gave no capsule, or one that was used before")
    data, _, _, ndim, kind, bits, lanes, shape, strides, offset = _TENSOR.unpack(
        ctypes.string_at(start, _TENSOR.size)
    )
    if ndim < 0 or (ndim and not shape):
        raise BufferError("the DLPack tensor has no shape")
    numbers = ctypes.c_int64 * ndim
    count = _count(numbers.from_address(shape)[:], numbers.from_address(strides)[:] if strides else None, 1)
    if (_KINDS.get(kind), bits, lanes) == ("f", 128, 2):
        kind, bits, lanes = _COMPLEX, 256, 1  # a complex long double, whose width does not fit DLPack's field
    code = f"{_KINDS[kind]}{bits // 8}" if kind in _KINDS else "B"
    # Left unconsumed, the capsule frees the tensor when it goes.
    region.point(
        data + offset, count * lanes * bits // 8, bool(flags & _READ_ONLY), (array, capsule), code.encode()
    )


def _from_interface(region: Region, array: Any) -> None:
    interface = array.__cuda_array_interface__
    if not isinstance(interface, Mapping):
        raise TypeError("__cuda_array_interface__ is not a dict")
    (address, readonly), code = interface["data"], interface["typestr"]
    if code[1] == "O":
        raise TypeError("the array holds Python objects, whose addresses mean nothing to another process")
    itemsize = int(code[2:])
    if interface.get("mask") is not None or code[0] not in "<>=|":
        raise BufferError("the array is masked, or has no known byte order")
    count = _count(tuple(interface["shape"]), interface.get("strides"), itemsize)
    region.point(address, count * itemsize, readonly, array, b"B" if code[1] == "V" else code.encode())


def _count(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> int:
    """The number of items in an array, which must be contiguous in C or Fortran order."""
    if any(length < 0 for length in shape):
        raise BufferError(f"the array has the shape {shape}")
    count = math.prod(shape)
    if strides is not None and count:
        axes = list(zip(shape, strides, strict=True))
        if not (_is_dense(axes, itemsize) or _is_dense(axes[::-1], itemsize)):
            raise BufferError("the array is not contiguous; copy it first, or describe it with a datatype")
    return count


def _is_dense(axes: list[tuple[int, int]], step: int) -> bool:
    for length, stride in axes:
        if length > 1 and stride != step:
            return False
        step *= length
    return True
