"""A stream of messages that runs in the background and checks every byte, while a test breaks things.

    with CheckedStream(a, b) as stream:
        stream.advance()
        cut_a_link()
        stream.advance()

Leaving the block waits for the last message, and raises if any was lost, repeated, reordered or changed.
"""

import collections
import itertools
import random
import threading
import time

import nodefabric.sync

KIB = 1 << 10
MIXED = (
    0,
    1,
    8,
    8,
    63,
    64,
    65,
    1000,
    1500,
    4096,
    8193,
    64 * KIB - 1,
    64 * KIB,
    64 * KIB + 1,
    300_000,
    1024 * KIB,
)
END = 1 << 62  # added to the tag of the message that closes the stream
SPREAD = 65521  # so many messages in a row differ in content


class CheckedStream:
    """Sends between two daemons, `window` messages at a time, until it is closed or `count` are sent."""

    def __init__(self, source, target, sizes=MIXED, *, window=16, count=None, seed=0, timeout=60):
        self.received = 0
        self.arrivals = []  # (time.monotonic(), size) of each message
        self._daemons = source, target
        self._sizes, self._window, self._count, self._seed, self._timeout = (
            sizes,
            window,
            count,
            seed,
            timeout,
        )
        self._content = random.Random(seed).randbytes(max(sizes) + SPREAD)
        self._closing = self._ended = False
        self._errors = []
        self._news = threading.Condition()
        self._goal = 0

    def __enter__(self):
        self.sender, self.receiver = (nodefabric.sync.open(socket=str(each.socket)) for each in self._daemons)
        jobs = self._send, self._receive
        self._threads = [threading.Thread(target=self._guard, args=(job,), daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, error, trace):
        self._closing = True
        try:
            if error is None:
                self._await(END)
        except BaseException as late:
            kind, error, trace = type(late), late, late.__traceback__
            raise
        finally:
            for endpoint in (self.sender, self.receiver):
                endpoint.__exit__(kind, error, trace)
            for thread in self._threads:
                thread.join(self._timeout)
        if error is None and self._errors:
            raise self._errors[0]

    def advance(self, count=100):
        """Wait for `count` more messages."""
        self._await(self.received + count)

    def longest_stall(self, since=0.0):
        """The longest time between two messages, in seconds, of those after a `time.monotonic()`."""
        times = [moment for moment, _ in self.arrivals]
        return max(later - earlier for earlier, later in itertools.pairwise(times) if later >= since)

    def rate(self, start, end):
        """Bytes per second between two `time.monotonic()`."""
        return sum(size for moment, size in self.arrivals if start <= moment < end) / (end - start)

    def _await(self, goal):
        with self._news:
            self._goal = goal
            arrived = self._news.wait_for(
                lambda: self._errors or self._ended or self.received >= goal, self._timeout
            )
        if self._errors:
            raise self._errors[0]
        assert arrived, (
            f"the stream is stuck after {len(self.arrivals)} messages, the last at {self.arrivals[-3:]}, "
            f"and it is now {time.monotonic()}: {[daemon.status()['peers'] for daemon in self._daemons]}"
        )

    def _guard(self, job):
        try:
            job()
        except BaseException as error:
            with self._news:
                self._errors.append(error)
                self._news.notify_all()

    def _plan(self):
        choose = random.Random(self._seed).choice
        return ((number, number * 251 % SPREAD, choose(self._sizes)) for number in itertools.count())

    def _send(self):
        content = memoryview(self._content)
        pending = collections.deque()
        for number, start, size in self._plan():
            if number == self._count or (self._closing and self._count is None):
                break
            pending.append(
                self.sender.isend(self.receiver.address, content[start : start + size], tag=number)
            )
            if len(pending) >= self._window:
                pending.popleft().wait()
        self.sender.wait_all([*pending, self.sender.isend(self.receiver.address, b"", tag=END + number)])

    def _receive(self):
        posted = collections.deque()
        for number, start, size in self._plan():
            while len(posted) < self._window:
                posted.append(self.receiver.irecv(source=self.sender.address))
            message = posted.popleft().wait()
            assert message.tag % END == number, f"message {message.tag % END} came in place of {number}"
            if message.tag >= END:
                break
            assert message.size == size, f"message {number} has {message.size} bytes in place of {size}"
            assert self._content.startswith(message.data, start), (
                f"message {number} of {size} bytes is corrupt"
            )
            self.arrivals.append((time.monotonic(), size))
            self._count_to(number + 1)
        assert all(request.cancel() for request in posted), "a message came after the last"
        with self._news:
            self._ended = True
            self._news.notify_all()

    def _count_to(self, count):
        with self._news:
            self.received = count
            if count >= self._goal:
                self._news.notify_all()


def exchange(a, b, count=40, sizes=MIXED):
    """Check that messages get from each of two daemons to the other."""
    with CheckedStream(a, b, sizes, count=count), CheckedStream(b, a, sizes, count=count):
        pass
