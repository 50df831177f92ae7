"""Questions from one daemon to another, carried by notes."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from fabricd.errors import Refusal

if TYPE_CHECKING:
    from fabricd.daemon import Daemon

Question = TypeVar("Question")
Answer = TypeVar("Answer")


async def wait_until_joined(daemon: Daemon, name: str, patience: float) -> None:
    """Raises `Refusal`. An unlisted node is dialled only while one of the caller's endpoints names it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience):
            while name not in daemon.node.peers or not daemon.node.peers[name].joined:
                await asyncio.sleep(0.01)
            return
    peer = daemon.node.peers.get(name)
    raise Refusal(f'cannot reach node "{name}": {(peer and peer.failure) or "no answer"}')


class Inquiry(Generic[Question, Answer]):
    """One kind of question: asks it of peers, and answers it for them."""

    def __init__(
        self,
        daemon: Daemon,
        topic: str,
        kinds: tuple[type[Question], type[Answer]],
        answer: Callable[[str, Question], Answer],
    ) -> None:
        self._daemon = daemon
        self._topic = topic
        self._kinds = kinds
        self._answer = answer
        self._waiting: dict[tuple[str, int], asyncio.Future[Answer]] = {}
        daemon.notes.on(topic, self._hear)

    async def ask(self, peer: str, question: Question, patience: float) -> Answer | None:
        """None if the peer stays silent."""
        if peer == self._daemon.node.name:
            return self._answer(peer, question)
        key = peer, random.getrandbits(63)  # a count would start again after a restart
        self._waiting[key] = asyncio.get_running_loop().create_future()
        try:
            self._daemon.notes.send(peer, self._topic, [key[1], True, question])
            async with asyncio.timeout(patience):
                return await self._waiting[key]
        except TimeoutError:
            return None
        finally:
            del self._waiting[key]

    def _hear(self, peer: str, body: Any) -> None:
        number, is_question, content = msgspec.convert(body, tuple[int, bool, Any])
        if is_question:
            answer = self._answer(peer, msgspec.convert(content, self._kinds[0]))
            self._daemon.notes.send(peer, self._topic, [number, False, answer])
        elif (future := self._waiting.get((peer, number))) and not future.done():
            future.set_result(msgspec.convert(content, self._kinds[1]))
