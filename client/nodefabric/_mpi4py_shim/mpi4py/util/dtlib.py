"""mpi4py's own `dtlib`, extended to convert strings, raw bytes and times, each at its full size."""

import sys
from typing import Any

from nodefabric.MPI._datatype import Datatype

from .._installed import load

_STORED_AS = {"V": "B", "M": "q", "m": "q"}


def _get_datatype(dtype: Any) -> Datatype:
    if not dtype.itemsize and dtype.char == "V":
        raise ValueError(f"{dtype} has no size")
    basic = Datatype.fromcode(_STORED_AS.get(dtype.char, dtype.char))
    return basic if basic.size == dtype.itemsize else basic.Create_contiguous(dtype.itemsize // basic.size)


dtlib = load(__name__)
dtlib._get_datatype = _get_datatype
sys.modules[__name__] = dtlib
