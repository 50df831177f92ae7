from typing import final

def clock() -> int:
    """Monotonic microseconds."""

def current_core() -> int:
    """The core that runs the caller, counted from 1."""

def use_short_slices(wanted: bool) -> int:
    """Give the calling thread the shortest time slices, or the usual ones again. Raises `OSError`."""

@final
class Spinner:
    """Waits by yielding the core, for about `limit` microseconds, unless yielding has proved costly."""

    def __init__(self, limit: int) -> None: ...
    def willing(self, now: int, idle: int) -> bool:
        """Whether to go on spinning, after `idle` microseconds without work."""
    def pause(self, now: int) -> int:
        """Yield once. Returns the time afterwards."""
    def lent(self) -> int:
        """How long other threads ran during the last pause. That time does not count as spinning."""
    def learn(self, idle: int) -> int:
        """Note that work came after `idle` microseconds.

        If a longer spin would have caught it, spin longer.
        """
