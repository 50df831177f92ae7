"""The Cython bindings of libnf, the C client library. No other part of the SDK calls it.

`attaching` binds what comes before an endpoint is open, and `core` binds the open endpoint. Each has a `.pyi`
that documents its interface.
"""
