from typing import final

def clock() -> int:
    """Monotonic microseconds."""

def current_core() -> int:
    """The core that runs the caller, counted from 1."""

def ask_for_slice(length: int) -> int:
    """Ask for time slices of so many microseconds, or with 0 for the usual. Raises `OSError`."""

@final
class Spinner:
    """Waits by yielding the core, for `limit` microseconds, unless yielding has proved costly."""

    def __init__(self, limit: int) -> None: ...
    @property
    def limit(self) -> int: ...
    @property
    def lent(self) -> int:
        """How much of the last pause others worked in. That is no spinning, and counts against no limit."""
    def willing(self, now: int) -> bool: ...
    def pause(self, now: int) -> int:
        """Yield once. Returns the time."""
    def learn(self, idle: int) -> int:
        """Work came after this long. A gap that a longer spin would have bridged raises `limit`."""
