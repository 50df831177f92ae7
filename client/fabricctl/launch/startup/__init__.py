"""The folder that `fabricctl run` puts first on the `PYTHONPATH` of ranks that run without `--mpi4py`."""
