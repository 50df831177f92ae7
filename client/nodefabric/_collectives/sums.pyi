from fabric_core.native.memory import Memory

def add(left: Memory, right: Memory, floating: bool, itemsize: int) -> Memory:
    """Add `left` to `right`, and return that. Items are floats or integers of 4 or 8 bytes."""
