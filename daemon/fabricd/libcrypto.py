"""Loads libcrypto at start, so that a missing library does not first show as failing links."""

from fabric_core.config import Config, RailConfig
from fabric_core.crypto import cipher
from fabric_core.crypto.policy import OFF
from fabricd.errors import StartupError
from fabricd.rails.base import sought_kinds


def require_libcrypto(config: Config) -> None:
    """Raises `StartupError` if libcrypto is missing and any rail, even a future one, may be encrypted."""
    rails = [*config.rails, *(RailConfig(name=kind, kind=kind) for kind in sought_kinds(config))]
    unknown = "" if config.key_file else "127.0.0.1"  # with no cluster key, every rail is on loopback
    if all(config.policy(rail, rail.address or unknown) == OFF for rail in rails):
        return
    try:
        cipher.load()
    except OSError as error:
        raise StartupError(f"cannot encrypt links: {error}") from None
