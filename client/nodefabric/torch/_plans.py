"""Each of torch's collectives, in terms of the shared schedules.

A planner checks its arguments and raises before the collective takes a sequence number, so that a bad call
leaves the ranks in step. The plan that it returns runs later, on whichever thread makes progress.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fabric_core.native.memory import Memory
from nodefabric._collectives import algorithms
from nodefabric._collectives.layout import Layout
from nodefabric._collectives.schedule import Executor, Schedule
from nodefabric._collectives.spans import cut, joined, shares
from nodefabric.torch._reductions import operation_for
from nodefabric.torch._tensors import Outputs, check, same_type, source, view

Plan = Callable[[Executor], Schedule[Any]]


def check_rank(layout: Layout, rank: int) -> None:
    if not 0 <= rank < layout.size:
        raise ValueError(f"there is no rank {rank} in a group of {layout.size}")


def _check_list(layout: Layout, tensors: Sequence[Tensor], own: Tensor) -> None:
    """Check that there is a tensor for each rank, and that this rank's matches `own`."""
    if len(tensors) != layout.size:
        raise ValueError(f"the list needs a tensor for each of {layout.size} ranks, and has {len(tensors)}")
    same_type((*tensors, own))
    if tensors[layout.rank].numel() != own.numel():
        raise ValueError(
            f"this rank's tensor has {own.numel()} elements, and its place in the list "
            f"{tensors[layout.rank].numel()}"
        )


def _check_whole(layout: Layout, whole: Tensor, part: Tensor) -> None:
    same_type((whole, part))
    if whole.numel() != part.numel() * layout.size:
        raise ValueError(
            f"{layout.size} ranks with {part.numel()} elements each need a tensor of "
            f"{part.numel() * layout.size}, not {whole.numel()}"
        )


def in_turn(plans: Sequence[Plan]) -> Plan:
    def plan(executor: Executor) -> Schedule[None]:
        for each in plans:
            yield from each(executor)
            yield None

    return plan


def broadcast(layout: Layout, outputs: Outputs, tensor: Tensor, root: int) -> Plan:
    check_rank(layout, root)
    if layout.rank == root:
        outputs.tensors.append(tensor)
    data = source(tensor) if layout.rank == root else outputs.target(tensor)
    return lambda executor: algorithms.broadcast(executor, data, root)


def allreduce(
    layout: Layout, outputs: Outputs, tensor: Tensor, op: Any, borrow_scratch: Callable[[int], Memory]
) -> Plan:
    operation = operation_for(op, tensor.dtype)
    if tensor.is_sparse:
        if operation != operation_for(torch.distributed.ReduceOp.SUM, tensor.dtype):
            raise ValueError("sparse tensors can only be reduced with ReduceOp.SUM")
        return _sum_sparse(outputs, tensor)
    data = outputs.target(tensor)
    scratch = borrow_scratch(algorithms.SCRATCH) if algorithms.needs_scratch(layout, data.size) else None

    def plan(executor: Executor) -> Schedule[None]:
        yield from algorithms.allreduce(executor, data, data, operation.reduction, scratch)
        yield None
        operation.conclude(data, layout.size)

    return plan


def _sum_sparse(outputs: Outputs, tensor: Tensor) -> Plan:
    """Sum sparse tensors, such as the gradients of embeddings, by gathering every rank's entries."""
    own = tensor.detach().coalesce()
    own_indices, own_values = source(own.indices().T), source(own.values())
    outputs.tensors.append(tensor)

    def plan(executor: Executor) -> Schedule[None]:
        indices = joined((yield from algorithms.allgather_unsized(executor, own_indices)))
        values = joined((yield from algorithms.allgather_unsized(executor, own_values)))
        coordinates = view(indices, torch.int64).view(-1, own.sparse_dim()).T
        entries = view(values, own.dtype).view(coordinates.shape[1], *own.values().shape[1:])
        total = torch.sparse_coo_tensor(coordinates, entries, own.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    return plan


def reduce(layout: Layout, outputs: Outputs, tensor: Tensor, op: Any, root: int) -> Plan:
    check_rank(layout, root)
    operation = operation_for(op, tensor.dtype)
    if layout.rank != root:
        outputs.tensors.append(tensor)
        operand = source(tensor)
        return lambda executor: algorithms.reduce(executor, operand, None, operation.reduction, root)
    data = outputs.target(tensor)

    def plan(executor: Executor) -> Schedule[None]:
        yield from algorithms.reduce(executor, data, data, operation.reduction, root)
        operation.conclude(data, layout.size)

    return plan


def allgather(layout: Layout, outputs: Outputs, results: Sequence[Tensor], tensor: Tensor) -> Plan:
    _check_list(layout, results, tensor)
    own, targets = source(tensor), [outputs.target(result) for result in results]
    return lambda executor: algorithms.allgather(executor, own, targets)


def allgather_single(layout: Layout, outputs: Outputs, result: Tensor, tensor: Tensor) -> Plan:
    _check_whole(layout, result, tensor)
    own, targets = source(tensor), shares(outputs.target(result), layout.size)
    return lambda executor: algorithms.allgather(executor, own, targets)


def gather(layout: Layout, outputs: Outputs, results: Sequence[Tensor], tensor: Tensor, root: int) -> Plan:
    check_rank(layout, root)
    if layout.rank == root:
        _check_list(layout, results, tensor)
    own, targets = source(tensor), [outputs.target(result) for result in results]
    return lambda executor: algorithms.gather(executor, own, targets, root)


def scatter(layout: Layout, outputs: Outputs, result: Tensor, tensors: Sequence[Tensor], root: int) -> Plan:
    check_rank(layout, root)
    if layout.rank == root:
        _check_list(layout, tensors, result)
    sources, target = [source(tensor) for tensor in tensors], outputs.target(result)
    return lambda executor: algorithms.scatter(executor, sources, target, root)


def reduce_scatter(
    layout: Layout, outputs: Outputs, result: Tensor, tensors: Sequence[Tensor], op: Any
) -> Plan:
    _check_list(layout, tensors, result)
    whole = joined([source(tensor) for tensor in tensors])
    return _reduce_scatter(layout, outputs, result, whole, [tensor.nbytes for tensor in tensors], op)


def reduce_scatter_single(layout: Layout, outputs: Outputs, result: Tensor, tensor: Tensor, op: Any) -> Plan:
    _check_whole(layout, tensor, result)
    return _reduce_scatter(layout, outputs, result, source(tensor), [result.nbytes] * layout.size, op)


def _reduce_scatter(
    layout: Layout, outputs: Outputs, result: Tensor, whole: Memory, sizes: list[int], op: Any
) -> Plan:
    operation = operation_for(op, result.dtype)
    target = outputs.target(result)

    def plan(executor: Executor) -> Schedule[None]:
        yield from algorithms.reduce_scatter(executor, whole, sizes, target, operation.reduction)
        yield None
        operation.conclude(target, layout.size)

    return plan


def alltoall(layout: Layout, outputs: Outputs, results: Sequence[Tensor], tensors: Sequence[Tensor]) -> Plan:
    if len(tensors) != layout.size:
        raise ValueError(f"the list needs a tensor for each of {layout.size} ranks, and has {len(tensors)}")
    _check_list(layout, results, tensors[layout.rank])
    same_type(tensors)
    targets = [outputs.target(result) for result in results]
    sources = [_unaliased(source(tensor), targets) for tensor in tensors]
    return lambda executor: algorithms.alltoallv(executor, sources, targets)


def alltoall_single(
    layout: Layout,
    outputs: Outputs,
    result: Tensor,
    tensor: Tensor,
    result_rows: Sequence[int],
    tensor_rows: Sequence[int],
) -> Plan:
    same_type((result, tensor))
    target = outputs.target(result)
    # Always `alltoallv`, because a rank with even splits cannot know that the others have them too.
    targets = cut(target, _split(layout, result, result_rows))
    sources = cut(_unaliased(source(tensor), [target]), _split(layout, tensor, tensor_rows))
    if sources[layout.rank].size != targets[layout.rank].size:
        raise ValueError("what this rank sends itself differs in size from what it expects")
    return lambda executor: algorithms.alltoallv(executor, sources, targets)


def _split(layout: Layout, tensor: Tensor, rows: Sequence[int]) -> list[int]:
    """How many bytes of `tensor` belong to each rank."""
    check(tensor)
    count = len(tensor)
    rows = rows or [count // layout.size] * layout.size
    if len(rows) != layout.size or sum(rows) != count or min(rows) < 0:
        raise ValueError(f"cannot split {count} rows among {layout.size} ranks as {list(rows)}")
    return [tensor.nbytes // count * each if each else 0 for each in rows]


def _unaliased(data: Memory, targets: Sequence[Memory]) -> Memory:
    """`data`, or a copy if one of the targets overlaps it."""
    start, end = data.address(), data.address() + data.size
    overlaps = any(target.address() < end and start < target.address() + target.size for target in targets)
    return data.clone(0, data.size) if overlaps else data
