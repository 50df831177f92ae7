"""Dask's `fabric://` addresses. Dask loads this backend through its entry point, with no import."""

from nodefabric.dask._backend import FabricBackend

__all__ = ["FabricBackend"]
