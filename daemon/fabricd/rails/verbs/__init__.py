"""The `ud` and `rc` rails. Every module here imports without pyverbs; only `library` loads it."""
