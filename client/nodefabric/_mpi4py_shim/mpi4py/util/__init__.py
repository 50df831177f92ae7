"""Helpers that programs import from mpi4py. Those not in this folder come from the installed mpi4py."""

import os

from .._installed import FOLDERS

__path__ += [os.path.join(folder, "util") for folder in FOLDERS]
