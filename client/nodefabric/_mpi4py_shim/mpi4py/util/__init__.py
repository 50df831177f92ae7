"""Helpers that programs import from mpi4py."""
