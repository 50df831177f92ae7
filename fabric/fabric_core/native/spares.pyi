def recycle(kind: type) -> int:
    """Have a compiled class, of which each message makes an object, reuse the memory of dead ones."""
