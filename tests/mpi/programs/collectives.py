"""Collectives, with the sizes, datatypes and operations that mpi4py's suite leaves out."""

import time

import numpy as np
from common import refused
from mpi4py import MPI

COUNTS = [0, 1, 1000, 300_001]


def numbers(rank, count):
    return np.arange(count, dtype="l") * (rank + 1) + rank


def everyones(comm, count):
    return np.array([numbers(rank, count) for rank in range(comm.size)])


def check_results_are_right_on_both_sides_of_each_threshold(comm):
    for count in COUNTS:
        mine, all_rows, root = numbers(comm.rank, count), everyones(comm, count), count % comm.size
        row, rows = np.empty_like(mine), np.empty_like(all_rows)
        comm.Allreduce(mine, row)
        assert (row == all_rows.sum(axis=0)).all()
        comm.Reduce(mine, row, MPI.MAX, root)
        assert comm.rank != root or (row == all_rows.max(axis=0)).all()
        comm.Scan(mine, row)
        assert (row == all_rows[: comm.rank + 1].sum(axis=0)).all()
        comm.Reduce_scatter_block(all_rows, row)
        assert (row == mine * comm.size).all()
        row[:] = mine
        comm.Bcast(row, root)
        assert (row == all_rows[root]).all()
        comm.Allgather(mine, rows)
        assert (rows == all_rows).all()
        comm.Alltoall(MPI.IN_PLACE, rows)
        assert (rows == mine).all()


def check_a_count_for_each_rank_is_not_taken_for_an_earlier_calls_whole_buffer(comm):
    for count, given in (1, []), (comm.size, [comm.size]):
        all_rows = everyones(comm, count)
        rows = np.zeros_like(all_rows)
        comm.Alltoall([all_rows, *given, MPI.LONG], [rows, *given, MPI.LONG])
        assert (rows == all_rows[comm.rank]).all()
        comm.Allgather(MPI.IN_PLACE, [rows, *given, MPI.LONG])
        assert (rows == all_rows).all()


def check_a_call_that_resembles_an_earlier_one_does_what_it_says(comm):
    """All the calls have the same size, and the second round finds their cached plans."""
    size, total = comm.size, sum(range(comm.size))
    for turn in range(2):
        for dtype in "ld":
            mine, result = np.full(size, comm.rank + turn, dtype), np.empty(size, dtype)
            for operation, expected in (MPI.SUM, total + size * turn), (MPI.MAX, size - 1 + turn):
                comm.Allreduce(mine, result, operation)
                assert (result == expected).all()
                comm.Reduce(mine, result := np.zeros_like(mine), operation, size - 1)
                assert (result == expected * (comm.rank == size - 1)).all()
            comm.Allreduce(MPI.IN_PLACE, result := mine.copy())
            assert (result == total + size * turn).all()
            for root in (0, size - 1):
                comm.Bcast(result := mine.copy(), root)
                assert (result == root + turn).all()
            for source in (mine, MPI.IN_PLACE):
                comm.Alltoall(source, result := mine.copy())
                assert (result == np.arange(size) + turn).all()
            for source in (mine[:1], MPI.IN_PLACE):
                comm.Allgather(source, result := mine.copy())
                assert (result == np.arange(size) + turn).all()
        for dtype, datatype in ("l", MPI.LONG), ("d", MPI.DOUBLE):
            raw = bytearray(np.ones(2, dtype))
            comm.Allreduce(MPI.IN_PLACE, [raw, 1, datatype])
            assert np.frombuffer(raw, dtype).tolist() == [size, 1]
    with refused(ValueError, "differ in datatype"):
        comm.Allreduce(np.ones(size, "l"), np.ones(size, "d"))


def check_columns_are_scattered_and_gathered_by_datatype(comm):
    matrix = np.arange(5.0 * comm.size).reshape(5, comm.size)
    column = MPI.DOUBLE.Create_vector(5, 1, comm.size).Create_resized(0, 8).Commit()
    mine, again = np.empty(5), np.zeros_like(matrix)
    comm.Scatter([matrix, 1, column], mine)
    assert (mine == matrix[:, comm.rank]).all()
    again[:, comm.rank] = mine
    comm.Iallgather(MPI.IN_PLACE, [again, 1, column]).Wait()
    assert (again == matrix).all()


def check_an_operation_that_does_not_commute_sees_rank_order_and_its_datatypes_gaps(comm):
    padded = MPI.LONG.Create_contiguous(4).Create_resized(0, 40).Commit()

    def multiply(left, right, datatype):
        assert datatype == padded
        ours, theirs = (
            np.frombuffer(each, "l").reshape(-1, 5)[:, :4].reshape(-1, 2, 2) for each in (left, right)
        )
        theirs[:] = ours @ theirs

    product, operation = np.eye(2, dtype="l"), MPI.Op.Create(multiply)
    for rank in range(comm.size):
        product = product @ [[1, rank], [2, 1]]
    result = np.full((3, 5), -1)
    comm.Allreduce([np.array([[1, comm.rank, 2, 1, 0]] * 3), padded], [result, padded], operation)
    assert result.tolist() == [[*product.flat, -1]] * 3
    assert comm.allreduce([comm.rank]) == list(range(comm.size))


def check_maxloc_finds_the_lowest_rank_with_the_largest_value(comm):
    pairs = np.array([(min(comm.rank, 1), comm.rank), (-comm.rank, comm.rank)], np.dtype("f8,i4", align=True))
    comm.Allreduce(MPI.IN_PLACE, [pairs, MPI.DOUBLE_INT], MPI.MAXLOC)
    assert pairs.tolist() == [(min(comm.size - 1, 1),) * 2, (0, 0)]


def check_many_collectives_overlap_and_finish_in_any_order(comm):
    rows = [numbers(comm.rank, count) for count in COUNTS * 3]
    requests = [comm.Iallreduce(MPI.IN_PLACE, row) for row in rows]
    assert comm.bcast(comm.rank, comm.size - 1) == comm.size - 1
    for request in requests[:: -1 if comm.rank % 2 else 1]:
        request.Wait()
    assert all((row == everyones(comm, len(row)).sum(axis=0)).all() for row in rows)


def check_a_collective_advances_while_every_rank_computes(comm):
    row, expected = numbers(comm.rank, COUNTS[-1]), everyones(comm, COUNTS[-1]).sum(axis=0)
    request, deadline = comm.Iallreduce(MPI.IN_PLACE, row), time.monotonic() + 30
    while not (row == expected).all():
        assert time.monotonic() < deadline
    request.Wait()


def check_neighbours_on_a_grid_get_the_block_meant_for_their_side(comm):
    grid = comm.Create_cart(MPI.Compute_dims(comm.size, 2), [True, False])
    sides = np.full((4, 2), -1)
    grid.Neighbor_alltoall(np.array([(grid.rank, side) for side in range(4)]), sides)
    for side, neighbour in enumerate([*grid.Shift(0, 1), *grid.Shift(1, 1)]):
        assert sides[side].tolist() == ([-1, -1] if neighbour == MPI.PROC_NULL else [neighbour, side ^ 1])
    assert grid.Sub([False, True]).allgather(grid.coords) == [
        [grid.coords[0], j] for j in range(grid.dims[1])
    ]


def check_split_type_groups_ranks_by_node(comm):
    names = comm.allgather(MPI.Get_processor_name())
    local = comm.Split_type(MPI.COMM_TYPE_SHARED).allgather(comm.rank)
    assert local == [rank for rank, name in enumerate(names) if name == names[comm.rank]]
