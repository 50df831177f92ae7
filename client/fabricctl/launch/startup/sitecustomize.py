"""Runs `nodefabric/_mpi4py_shim/sitecustomize.py` as this module, without putting our mpi4py on the path.

A symbolic link would do the same, but pip unpacks a link in a zip archive as a text file.
"""

import os
from importlib.machinery import SourceFileLoader

if __name__ == "sitecustomize":
    _source = os.path.normpath(f"{__file__}/../../../../nodefabric/_mpi4py_shim/sitecustomize.py")
    exec(SourceFileLoader(__name__, _source).get_code(__name__) or "")
