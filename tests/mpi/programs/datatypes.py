"""Datatypes, against NumPy's idea of the same elements."""

import itertools
import pickle
import random

import numpy as np
from common import raises
from mpi4py import MPI


def picked(datatype, array, count=1):
    """The elements of `array` that the datatype covers, in its order."""
    result = np.empty(datatype.size * count // array.itemsize, array.dtype)
    MPI.COMM_SELF.Sendrecv([array, count, datatype.Commit()], 0, 0, result, 0, 0)
    return result


def random_type(chance, depth):
    """A datatype of ints, the positions of its elements, and its extent in elements."""
    if depth == 0:
        return MPI.INT, [0], 1
    old, positions, extent = random_type(chance, depth - 1)
    lengths = [chance.randint(1, 3) for _ in range(chance.randint(1, 3))]
    starts = [chance.randint(0, 6) for _ in lengths]
    match chance.randrange(4):
        case 0:
            lengths, starts = (
                [lengths[0]] * len(lengths),
                [starts[0] * block for block in range(len(lengths))],
            )
            new = old.Create_vector(len(lengths), lengths[0], starts[1] if len(starts) > 1 else 1)
        case 1:
            new = old.Create_indexed(lengths, starts)
        case 2:
            new = MPI.Datatype.Create_struct(
                lengths, [4 * extent * start for start in starts], [old] * len(starts)
            )
        case _:
            return old.Create_resized(0, 4 * (extent + starts[0])), positions, extent + starts[0]
    items = [start + item for start, length in zip(starts, lengths, strict=True) for item in range(length)]
    return (
        new,
        [item * extent + position for item in items for position in positions],
        (max(items) - min(items) + 1) * extent,
    )


def check_nested_types_pick_the_elements_that_they_describe(comm):
    chance, array = random.Random(5), np.arange(50_000, dtype="i")
    for _ in range(300):
        datatype, positions, extent = random_type(chance, chance.randint(1, 4))
        assert (datatype.size, datatype.extent) == (4 * len(positions), 4 * extent)
        assert (datatype.true_lb, datatype.true_ub) == (4 * min(positions), 4 * max(positions) + 4)
        assert picked(datatype, array, 2).tolist() == positions + [
            extent + position for position in positions
        ]
        assert picked(pickle.loads(pickle.dumps(datatype)), array).tolist() == positions


def check_a_subarray_is_a_slice_in_either_order(comm):
    for order, name in ((MPI.ORDER_C, "C"), (MPI.ORDER_F, "F")):
        array = np.arange(120.0).reshape((4, 5, 6), order=name)
        part = MPI.DOUBLE.Create_subarray(array.shape, (2, 3, 4), (1, 0, 2), order)
        assert (picked(part, array) == array[1:3, 0:3, 2:6].ravel(name)).all()
        assert part.Get_extent() == (0, array.nbytes)


def check_a_distributed_array_deals_out_blocks_and_cycles(comm):
    array, how = np.arange(77).reshape(7, 11), [MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC]
    for rank, (row, column) in enumerate(itertools.product(range(2), range(3))):
        share = MPI.LONG.Create_darray(6, rank, array.shape, how, [MPI.DISTRIBUTE_DFLT_DARG, 2], [2, 3])
        assert (
            picked(share, array) == array[4 * row : 4 * row + 4, np.arange(11) // 2 % 3 == column].ravel()
        ).all()


def check_a_struct_is_padded_as_in_c(comm):
    assert MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.DOUBLE, MPI.CHAR]).Get_extent() == (0, 16)


def check_bottom_takes_absolute_addresses(comm):
    first, second = np.array([1, 2], "i"), np.array([3], "i")
    both = MPI.Datatype.Create_struct(
        [2, 1], [MPI.Get_address(first), MPI.Get_address(second)], [MPI.INT] * 2
    )
    MPI.COMM_SELF.Sendrecv(np.array([7, 8, 9], "i"), 0, 0, [MPI.BOTTOM, 1, both.Commit()], 0, 0)
    assert (first.tolist(), second.tolist()) == ([7, 8], [9])


def check_a_short_message_fills_only_the_first_elements(comm):
    pairs, array, status = MPI.INT.Create_vector(3, 2, 3).Commit(), np.zeros(8, "i"), MPI.Status()
    MPI.COMM_SELF.Sendrecv(np.array([1, 2, 3], "i"), 0, 0, [array, 1, pairs], 0, 0, status)
    assert array.tolist() == [1, 2, 0, 3, 0, 0, 0, 0]
    assert (status.Get_count(pairs), status.Get_elements(pairs)) == (MPI.UNDEFINED, 3)


def check_a_column_is_named_by_a_view_of_its_first_element(comm):
    matrix = np.arange(12).reshape(3, 4)
    assert picked(MPI.LONG.Create_vector(3, 1, 4), matrix[0, 2:3]).tolist() == [2, 6, 10]


def check_packed_bytes_are_received_as_their_types(comm):
    packed, array = bytearray(12), np.zeros(3, "i")
    position = MPI.INT.Pack(np.array([5], "i"), packed, 0, comm)
    MPI.INT.Pack(np.array([6, 7], "i"), packed, position, comm)
    MPI.COMM_SELF.Sendrecv([packed, MPI.PACKED], 0, 0, array, 0, 0)
    assert array.tolist() == [5, 6, 7]
    with raises(MPI.ERR_TRUNCATE):
        MPI.INT.Pack(array, packed, 1, comm)


def check_external32_is_big_endian_with_fixed_sizes(comm):
    for datatype, value, expected in (
        (MPI.LONG, -2, "fffffffe"),
        (MPI.FLOAT, 1.5, "3fc00000"),
        (MPI.LONG_DOUBLE, -1.5, "bfff8000" + "00" * 12),
    ):
        packed, array = bytearray(len(expected) // 2), np.zeros(1, datatype.typechar)
        datatype.Pack_external("external32", array + value, packed, 0)
        datatype.Unpack_external("external32", packed, 0, array)
        assert (packed.hex(), array[0]) == (expected, value)


def check_a_record_dtype_becomes_a_datatype_and_back(comm):
    from mpi4py.util.dtlib import from_numpy_dtype, to_numpy_dtype

    dtype = np.dtype("i1,(2,3)f8,i2", align=True)
    records, copy = np.ones(3, dtype), np.zeros(3, dtype)
    datatype = from_numpy_dtype(dtype).Commit()
    MPI.COMM_SELF.Sendrecv([records, datatype], 0, 0, [copy, datatype], 0, 0)
    assert (copy == records).all()
    assert to_numpy_dtype(datatype) == dtype
    for code in ("S10", "U3", "V5", "M8[s]", "i2,S7"):
        assert from_numpy_dtype(code).size == np.dtype(code).itemsize
