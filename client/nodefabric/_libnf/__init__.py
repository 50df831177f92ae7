"""The Cython bindings of the C client library, which are all that the rest of the SDK knows of it."""
