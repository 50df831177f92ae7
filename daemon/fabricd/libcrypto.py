"""Makes sure of libcrypto at the start, so that its lack does not first show as links that fail."""

from fabric_core.config import Config, RailConfig
from fabric_core.crypto import cipher
from fabric_core.crypto.policy import OFF
from fabricd.errors import StartupError
from fabricd.rails.base import sought_kinds


def require_libcrypto(config: Config) -> None:
    """Raises `StartupError` if it is missing and a rail may be encrypted, even one that is found later."""
    rails = [*config.rails, *(RailConfig(name=kind, kind=kind) for kind in sought_kinds(config))]
    unknown = "" if config.key_file else "127.0.0.1"  # with no cluster key, every rail is on loopback
    if all(config.policy(rail, rail.address or unknown) == OFF for rail in rails):
        return
    try:
        cipher.load()
    except OSError as error:
        raise StartupError(f"cannot encrypt links: {error}") from None
