"""The core's reductions beside NumPy's."""

import numpy as np
import pytest

from fabric_core.native.memory import borrow
from nodefabric._collectives.numeric import OPERATIONS, numeric

TYPES = ["b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", ">i4"]


def operands(dtype, count):
    """An array of random bits at an odd address, so that it has overflows, zeros and NaNs."""
    chance = np.random.default_rng(count)
    raw = np.frombuffer(bytearray(chance.bytes(2 * count * dtype.itemsize + 1)), dtype, offset=1)
    if dtype.kind == "b":
        raw[:] = chance.random(len(raw)) < 0.5
    raw[::3] = 0
    if dtype.kind == "f":
        raw[::7] = np.nan
    return raw[:count], raw[count:]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_result_is_numpys_whoever_computes_it(operation):
    name, kinds = OPERATIONS[operation]
    for dtype in (each for each in map(np.dtype, TYPES) if each.kind in kinds):
        for count in (0, 1, 7, 64, 203):
            left, right = operands(dtype, count)
            with np.errstate(all="ignore"):
                expected = getattr(np, name)(left, right).astype(dtype)
            numeric(operation, dtype).apply(borrow(left), borrow(right))
            assert np.array_equal(right, expected, equal_nan=dtype.kind in "fc"), (dtype, count)


def test_the_usual_reductions_need_no_python():
    for operation in ("sum", "prod", "max", "min"):
        assert all(numeric(operation, dtype).reducer for dtype in ("i4", "i8", "u8", "f4", "f8"))
