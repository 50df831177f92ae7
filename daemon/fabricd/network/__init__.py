"""Keeps rails open and peers joined: everything about links except the bytes that they carry."""

from fabricd.network.network import Network

__all__ = ["Network"]
