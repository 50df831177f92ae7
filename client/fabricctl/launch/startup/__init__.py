"""On the `PYTHONPATH` of ranks that run without `--mpi4py`."""
