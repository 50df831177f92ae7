"""Claims the path of the control socket."""

import contextlib
import fcntl
import os
import socket
import stat
from pathlib import Path

from fabricd.errors import StartupError


class SocketFile:
    """Binds at once, so that a second daemon fails early, and listens only when the daemon is ready."""

    def __init__(self, path: str, private: bool) -> None:
        self.path = path
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            folder = Path(path).parent
            folder.mkdir(mode=0o700 if private else 0o755, parents=True, exist_ok=True)
            if private and folder.lstat().st_uid != os.geteuid():
                raise StartupError(f"{folder} belongs to another user. Set `socket` in a config file")
            self._lock = self._take_lock()
            self._replace_stale()
            self.socket.bind(path)
            os.chmod(path, 0o666)
        except OSError as error:
            raise StartupError(f"cannot make the socket {path}: {error.strerror or error}") from None

    def _take_lock(self) -> int:
        """A socket that does not listen yet looks stale, so it cannot keep a second daemon out."""
        name = f"{self.path}.lock"
        while True:
            lock = os.open(name, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._taken() from None
            if os.fstat(lock).st_nlink:  # else its last holder removed it as we opened it
                return lock
            os.close(lock)

    def _taken(self) -> StartupError:
        return StartupError(f"another daemon is already running on the socket {self.path}")

    def _replace_stale(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(self.path).st_mode):
                raise StartupError(f"{self.path} exists and is not a socket")
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
                try:
                    probe.connect(self.path)
                except ConnectionRefusedError:
                    os.unlink(self.path)
                else:
                    raise self._taken()

    def listen(self) -> socket.socket:
        self.socket.listen(4096)
        return self.socket

    def remove(self) -> None:
        self.socket.close()
        for name in (self.path, f"{self.path}.lock"):
            Path(name).unlink(missing_ok=True)
        os.close(self._lock)
