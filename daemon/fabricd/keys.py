"""The keys that authenticate every link: the cluster's, or else one private to the user."""

import contextlib
import logging
import os
import secrets
import stat
import tempfile
from pathlib import Path
from typing import Final

from fabric_core.config import Config
from fabric_core.limits import MAX_KEY, MIN_KEY
from fabricd.errors import StartupError

# No environment variable moves this folder, because a user's service and shell must find the same key.
PRIVATE_KEYS: Final = Path("/tmp")

log = logging.getLogger(__name__)


def load_keys(config: Config) -> list[bytes]:
    """Read the keys, the preferred one first. Raises `StartupError`."""
    return [_read_key(Path(path).expanduser()) for path in config.key_file or ()] or [_private_key()]


def _read_key(path: Path) -> bytes:
    remedy = f"Make one with `fabricctl keygen {path}`, and copy it to every node"
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            raise StartupError(f"key_file {path} is not a regular file")
        with path.open("rb") as file:
            key = file.read(MAX_KEY + 1)
    except FileNotFoundError:
        raise StartupError(f"key_file {path} does not exist. {remedy}") from None
    except OSError as error:
        raise StartupError(f"cannot read key_file {path} as uid {os.geteuid()}: {error.strerror}") from None
    if len(key) > MAX_KEY:
        raise StartupError(f"key_file {path} is over the limit of {MAX_KEY} bytes. Is it the right file?")
    key = key.strip()
    if len(key) < MIN_KEY:
        raise StartupError(f"key_file {path} holds {len(key)} bytes, and a key needs {MIN_KEY}. {remedy}")
    if mode & stat.S_IRWXO:
        log.warning("key_file %s is open to every user, who can then pose as any other: chmod o= it", path)
    return key


def _private_key() -> bytes:
    folder = PRIVATE_KEYS / f"nodefabric-key-{os.geteuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise PermissionError(0, "it is not private to this user")
        if not (folder / "key").exists():
            with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as draft:
                draft.write(secrets.token_hex(32).encode())
                # With a link, one of several starting daemons wins, and none reads half a key.
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, folder / "key")
    except OSError as error:
        # Another user may have made the folder first. That must not stop this daemon from serving its own
        # node.
        log.warning(
            "cannot keep a key in %s: %s. No peer can join without a key_file", folder, error.strerror
        )
        return secrets.token_bytes(32)
    return _read_key(folder / "key")
