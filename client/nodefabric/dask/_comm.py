"""Dask's `Comm`: turns its messages into frames, and back."""

from __future__ import annotations

import weakref
from typing import Any

import dask.config
from dask.utils import parse_bytes
from distributed.comm.core import Comm, CommClosedError
from distributed.comm.utils import from_frames, to_frames

from nodefabric.dask._stream import CommStream


class FabricComm(Comm):
    def __init__(self, stream: CommStream, local_address: str, peer_address: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self._stream = stream
        self._local_addr = local_address  # `distributed.comm.connect` reads both by these names
        self._peer_addr = peer_address
        self._shard_size = parse_bytes(dask.config.get("distributed.comm.shard"))
        weakref.finalize(self, stream.abort)

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    async def read(self, deserializers: Any = None) -> Any:
        try:
            frames = await self._stream.read()
        except CommClosedError as error:
            raise self._closed_error(error) from error.__cause__
        except BaseException:
            self.abort()  # as on TCP: a reply that nobody awaits must not be taken for the next one
            raise
        return await from_frames(
            frames,
            deserialize=self.deserialize,
            deserializers=deserializers,
            allow_offload=self.allow_offload,
        )

    async def write(self, msg: Any, serializers: Any = None, on_error: str | None = "message") -> int:
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={"sender": self.local_info, "recipient": self.remote_info, **self.handshake_options},
            frame_split_size=self._shard_size,
        )
        try:
            return self._stream.write(frames)
        except CommClosedError as error:
            raise self._closed_error(error) from error.__cause__

    def _closed_error(self, error: CommClosedError) -> CommClosedError:
        return CommClosedError(f"in {self!r}: {error}")

    async def close(self) -> None:
        await self._stream.close()

    def abort(self) -> None:
        self._stream.abort()

    def closed(self) -> bool:
        return self._stream.closed
