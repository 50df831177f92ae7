"""Claims the path of the control socket."""

import contextlib
import fcntl
import os
import socket
import stat
from pathlib import Path

from fabric_core.control import user_socket
from fabricd.errors import StartupError


class SocketFile:
    """The bound control socket. If systemd made it, `lock` is None and the file is not ours to remove."""

    def __init__(self, path: str, sock: socket.socket, lock: int | None) -> None:
        self.path = path
        self.socket = sock
        self.lock = lock

    def listen(self) -> socket.socket:
        self.socket.listen(4096)
        self.socket.setblocking(False)
        return self.socket

    def remove(self) -> None:
        self.socket.close()
        if self.lock is not None:
            for name in (self.path, f"{self.path}.lock"):
                Path(name).unlink(missing_ok=True)
            os.close(self.lock)


def claim(path: str) -> SocketFile:
    """Bind the socket at once, so that a second daemon fails early. Nobody connects before `listen`."""
    private = path == user_socket(os.environ, os.geteuid())
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        folder = Path(path).parent
        folder.mkdir(mode=0o700 if private else 0o755, parents=True, exist_ok=True)
        if private and folder.lstat().st_uid != os.geteuid():
            raise StartupError(f"{folder} belongs to another user. Set `socket` in a config file")
        lock = _take_lock(path)
        _replace_stale(path)
        sock.bind(path)
        os.chmod(path, 0o666)
    except OSError as error:
        raise StartupError(f"cannot make the socket {path}: {error.strerror or error}") from None
    return SocketFile(path, sock, lock)


def _take_lock(path: str) -> int:
    """Lock a file beside the socket.

    The socket itself cannot keep a second daemon out: until it listens, it looks stale.
    """
    name = f"{path}.lock"
    while True:
        lock = os.open(name, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(path) from None
        if os.fstat(lock).st_nlink:  # 0 if its last holder removed the file just as we opened it
            return lock
        os.close(lock)


def _taken(path: str) -> StartupError:
    return StartupError(f"another daemon is already running on the socket {path}")


def _replace_stale(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise StartupError(f"{path} exists and is not a socket")
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)
            else:
                raise _taken(path)
