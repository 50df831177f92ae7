"""Puts `nodefabric.MPI` in this module's place."""

import sys

import nodefabric.MPI

sys.modules[__name__] = nodefabric.MPI
