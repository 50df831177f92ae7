"""Resolves a neighbour's Ethernet address without blocking the event loop.

On RoCE, making an address handle or connecting a pair blocks for a second if the neighbour does not answer.
pyverbs keeps the GIL meanwhile, so calling it on a thread would not help. Instead, a thread makes the same
handle by calling libibverbs directly. That leaves the answer in the kernel's table, where pyverbs finds it.
"""

import asyncio
import ctypes
import errno
import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Final

from fabricd.rails.verbs.ports import HOP_LIMIT, Hop, SourcePort

THREADS: Final = 16


class _GlobalRoute(ctypes.Structure):
    _fields_ = (
        ("dgid", c_uint64 * 2),
        ("flow_label", c_uint32),
        *((name, c_uint8) for name in ("sgid_index", "hop_limit", "traffic_class")),
    )


class _AhAttr(ctypes.Structure):
    _fields_ = (
        ("grh", _GlobalRoute),
        ("dlid", c_uint16),
        *((name, c_uint8) for name in ("sl", "src_path_bits", "static_rate", "is_global", "port_num")),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libibverbs.so.1", use_errno=True)
    library.ibv_get_device_list.restype = POINTER(c_void_p)
    library.ibv_get_device_name.restype = c_char_p
    for function in (library.ibv_open_device, library.ibv_alloc_pd, library.ibv_create_ah):
        function.restype = c_void_p
    return library


def _made(pointer: int | None) -> c_void_p:
    if not pointer:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return c_void_p(pointer)


def _open(name: str) -> c_void_p:
    library = _library()
    devices = library.ibv_get_device_list(None)
    try:
        for device in map(c_void_p, itertools.takewhile(bool, devices or ())):
            if library.ibv_get_device_name(device).decode() == name:
                return _made(library.ibv_open_device(device))
        raise OSError(f"{name} has gone")
    finally:
        if devices:
            library.ibv_free_device_list(devices)


class Neighbours:
    """Does nothing on InfiniBand. On RoCE, it opens the rail's device a second time. Raises `OSError`."""

    def __init__(self, source: SourcePort) -> None:
        self._source = source
        if source.port.infiniband:
            return
        self._context = _open(source.port.device)
        try:
            self._domain = _made(_library().ibv_alloc_pd(self._context))
        except OSError:
            _library().ibv_close_device(self._context)
            raise
        self._threads = ThreadPoolExecutor(THREADS, "neighbours")
        self._users = 1

    async def find(self, hop: Hop) -> None:
        """Return once verbs can address `hop` without blocking. Raises `OSError`."""
        if self._source.port.infiniband:
            return
        loop = asyncio.get_running_loop()
        job = self._threads.submit(self._try, hop)
        self._users += 1
        job.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(self._leave))
        try:
            await asyncio.wrap_future(job)
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                return  # mana has no address handles, so connecting a pair must block
            raise OSError(f"cannot resolve the Ethernet address of {hop}: {error.strerror}") from error

    def close(self) -> None:
        if not self._source.port.infiniband:
            self._threads.shutdown(wait=False)
            self._leave()

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            _library().ibv_dealloc_pd(self._domain)
            _library().ibv_close_device(self._context)

    def _try(self, hop: Hop) -> None:
        route = _GlobalRoute(
            (c_uint64 * 2).from_buffer_copy(hop.gid), 0, self._source.gid.table_index, HOP_LIMIT
        )
        attributes = _AhAttr(route, is_global=1, port_num=self._source.port.number)
        _library().ibv_destroy_ah(_made(_library().ibv_create_ah(self._domain, ctypes.byref(attributes))))
