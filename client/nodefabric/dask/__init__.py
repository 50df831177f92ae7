"""Dask's `fabric://` addresses. Dask finds the backend by its entry point, so nothing need import this."""

from nodefabric.dask._backend import FabricBackend

__all__ = ["FabricBackend"]
