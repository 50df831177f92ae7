"""Questions from one daemon to another, carried by notes."""

import asyncio
import contextlib
import random
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from fabric_core.node.node import Node
from fabricd.errors import Refusal
from fabricd.notes import Notes

Question = TypeVar("Question")
Answer = TypeVar("Answer")


async def wait_until_joined(node: Node, name: str, timeout: float) -> None:
    """Raises `Refusal` on a time-out. An unlisted node is dialled only while an endpoint names it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while name not in node.peers or not node.peers[name].joined:
                await asyncio.sleep(0.01)
            return
    peer = node.peers.get(name)
    raise Refusal(f'cannot reach node "{name}": {(peer and peer.failure) or "no answer"}')


class Rpc(Generic[Question, Answer]):
    """One kind of question between daemons. It asks peers, and answers what peers ask."""

    def __init__(
        self,
        notes: Notes,
        topic: str,
        kinds: tuple[type[Question], type[Answer]],
        answer: Callable[[str, Question], Answer],
    ) -> None:
        self._notes = notes
        self._topic = topic
        self._kinds = kinds
        self._answer = answer
        self._waiting: dict[tuple[str, int], asyncio.Future[Answer]] = {}
        notes.on(topic, self._hear)

    async def ask(self, peer: str, question: Question, timeout: float) -> Answer | None:
        """Return the peer's answer, or None if there is none in time."""
        if peer == self._notes.node.name:
            return self._answer(peer, question)
        key = peer, random.getrandbits(63)  # random, because a counter would repeat after a restart
        self._waiting[key] = asyncio.get_running_loop().create_future()
        try:
            self._notes.send(peer, self._topic, [key[1], True, question])
            async with asyncio.timeout(timeout):
                return await self._waiting[key]
        except TimeoutError:
            return None
        finally:
            del self._waiting[key]

    def _hear(self, peer: str, body: Any) -> None:
        number, is_question, content = msgspec.convert(body, tuple[int, bool, Any])
        if is_question:
            answer = self._answer(peer, msgspec.convert(content, self._kinds[0]))
            self._notes.send(peer, self._topic, [number, False, answer])
        elif (future := self._waiting.get((peer, number))) and not future.done():
            future.set_result(msgspec.convert(content, self._kinds[1]))
