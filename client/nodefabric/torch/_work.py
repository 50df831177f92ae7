"""Torch's handle on an operation."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta
from time import monotonic

from torch import Tensor
from torch.autograd import _profiler_enabled
from torch.autograd.profiler import record_function
from torch.distributed import DistBackendError, Work
from torch.futures import Future

from nodefabric._collectives.team import Run
from nodefabric._libnf.core import Contact, Request
from nodefabric.torch._options import seconds
from nodefabric.torch._runtime import Runtime
from nodefabric.torch._tensors import Outputs
from nodefabric.torch._uncompiled import uncompiled


def failure(label: str, cause: BaseException) -> DistBackendError:
    """Programs written for gloo catch `RuntimeError`. The fabric's own error is the cause."""
    error = DistBackendError(str(cause) if label in str(cause) else f"{label} failed: {cause}")
    error.__cause__ = cause
    return error


def profiled(name: str, start: Callable[..., FabricWork], *arguments: object) -> FabricWork:
    """Start an operation. A profiler that is running sees it last until it has finished."""
    if not _profiler_enabled():
        return start(*arguments)
    with record_function(f"fabric:{name}") as event:
        work = start(*arguments)
        event._call_end_callbacks_on_future(work.get_future())
    return work


@uncompiled
class FabricWork(Work):
    """An operation that fails after `timeout` seconds, and then leaves its tensors alone."""

    def __init__(self, runtime: Runtime, request: Request, outputs: Outputs, timeout: float) -> None:
        super().__init__()
        self.request = request
        self._runtime = runtime
        self._outputs = outputs
        self._timeout = timeout
        self._deadline: float | None = None  # the clock starts when something waits for it
        self._reason: BaseException | None = None  # why it was given up
        self._future: Future[list[Tensor]] | None = None

    def drive(self) -> None:
        """Let the operation advance and time out even while nobody waits for it."""
        if self._deadline is None and not self.request.finished:
            self._deadline = monotonic() + self._timeout
            self._runtime.drive(self)

    def expire(self, now: float) -> bool:
        """Give up if it is overdue. Returns whether it has finished."""
        if self._deadline is not None and now >= self._deadline and not self.request.finished:
            self.give_up(TimeoutError(f"{self.request.label} timed out after {self._timeout:g} s"))
        return self.request.finished

    def give_up(self, reason: BaseException) -> None:
        self._reason = reason
        self._runtime.core.abandon(self.request)

    def _settle(self) -> BaseException | None:
        """The error of a finished operation. If it has none, the outputs are now in place."""
        if self.request.cancelled:
            return self._reason or RuntimeError("the process group was destroyed")
        self.request.seen = True
        return self.request.error

    def wait(self, timeout: timedelta | None = None) -> bool:
        """An operation outlives a `timeout` given here, and can be waited for again."""
        core, limit = self._runtime.core, seconds(timeout)
        if limit is not None:
            if not core.wait(self.request, limit):
                raise DistBackendError(f"the wait for {self.request.label} timed out after {limit:g} s")
        elif not self.request.finished:
            self._deadline = self._deadline or monotonic() + self._timeout
            while not self.expire(monotonic()):
                core.wait(self.request, max(self._deadline - monotonic(), 0.0))
        self.result()
        return True

    def is_completed(self) -> bool:
        if not self.request.finished:
            self._runtime.core.poll()
        if not self.request.finished:
            return False
        self._settle()
        return True

    def exception(self) -> DistBackendError | None:
        cause = self._settle() if self.request.finished else None
        return None if cause is None else failure(self.request.label, cause)

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        if not self.request.finished:
            raise RuntimeError(f"{self.request.label} has not finished; wait() for it first")
        if (error := self.exception()) is not None:
            raise error
        return self._outputs.tensors

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            # C++ callers, such as DistributedDataParallel, see an error only if a callback has raised it.
            finished: Future[None] = Future()
            self._future = finished.then(lambda _: self.result())

            def announce() -> None:
                finished.set_result(None)

            if self.request.finished:
                announce()
            else:
                self._runtime.core.on_done(self.request, lambda _: self._runtime.call(announce))
                self.drive()
        return self._future


@uncompiled
class Collective(FabricWork):
    def __init__(
        self, runtime: Runtime, request: Request, outputs: Outputs, timeout: float, run: Run
    ) -> None:
        super().__init__(runtime, request, outputs, timeout)
        self._run = run

    def give_up(self, reason: BaseException) -> None:
        self._run.abandon(reason)
        self._runtime.core.wait(self.request)


@uncompiled
class Receive(FabricWork):
    def __init__(
        self,
        runtime: Runtime,
        request: Request,
        outputs: Outputs,
        timeout: float,
        rank_of: Callable[[Contact], int],
    ) -> None:
        super().__init__(runtime, request, outputs, timeout)
        self._rank_of = rank_of
        self._lock = threading.Lock()

    def _settle(self) -> BaseException | None:
        if (error := super()._settle()) is not None:
            return error
        (tensor,) = self._outputs.tensors
        if self.request.size != tensor.nbytes:
            return ValueError(f"{self.request.size} bytes came for a tensor of {tensor.nbytes}")
        with self._lock:
            self._outputs.settle()
        return None

    def _source_rank(self) -> int:
        if self.request.contact is None:
            raise RuntimeError(f"{self.request.label} has no source yet; wait() for it first")
        return self._rank_of(self.request.contact)

    source_rank = _source_rank
