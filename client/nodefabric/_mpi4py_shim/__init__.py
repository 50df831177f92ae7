"""The folder that `fabricctl run --mpi4py` puts first on the path, so that `import mpi4py` finds ours."""
