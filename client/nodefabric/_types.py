"""Names that only a type checker needs."""

from typing import Any

# `collections.abc.Buffer` needs Python 3.12, and before that NumPy's arrays do not claim to be one.
Buffer = Any
