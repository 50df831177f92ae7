"""Helpers that programs import from mpi4py. Those that are not in this folder are its own."""

import os

from .._installed import FOLDERS

__path__ += [os.path.join(folder, "util") for folder in FOLDERS]
