"""Names that only a type checker needs."""

from typing import Any

# `collections.abc.Buffer` needs Python 3.12, and on older versions NumPy's arrays are not typed as buffers.
Buffer = Any
