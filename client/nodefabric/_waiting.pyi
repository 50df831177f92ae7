from typing import final

@final
class Guard:
    """A lock that costs nothing while it is free, because the GIL already orders its users."""

    def enter(self) -> int: ...
    def leave(self) -> int: ...

def sleep_on(one: int, other: int, timeout: int) -> int:
    """Sleep until either bell rings or a signal comes, for at most `timeout` microseconds."""

def run_signal_handlers() -> int: ...
