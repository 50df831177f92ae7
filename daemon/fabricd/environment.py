"""What a daemon takes from its environment: its config, its name and the path of its socket."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Final, NamedTuple

from fabric_core.addresses import check_name
from fabric_core.config import Config, ConfigError, parse_config
from fabric_core.control import SYSTEM_SOCKET, user_socket
from fabric_core.limits import MAX_CONFIG
from fabricd.errors import StartupError
from fabricd.rails.base import RailDown
from fabricd.rails.nics import list_nics

SYSTEM_CONFIG: Final = Path("/etc/fabricd/fabricd.toml")


class Setup(NamedTuple):
    config: Config
    text: str  # of the config
    node: str
    socket: str


def default_config() -> Path | None:
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = SYSTEM_CONFIG if os.geteuid() == 0 else Path(home, "fabricd", "fabricd.toml")
    return path if os.path.exists(path) else None


def load_setup(path: Path | None, text: str | None = None, given_socket: str | None = None) -> Setup:
    """Read the config, or parse `text` if it is given. Raises `StartupError`.

    `given_socket` replaces the default path of the socket.
    """
    try:
        text = _read(path) if text is None else text
        config = parse_config(text)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
    except ConfigError as error:
        raise StartupError(f"{path}: {error}") from None
    return Setup(config, text, _node_name(config), config.socket or given_socket or _default_socket(path))


def _read(path: Path | None) -> str:
    if path is None:
        return ""
    with path.open(encoding="utf-8-sig") as file:
        return file.read(MAX_CONFIG + 1)  # the parser refuses what is over the limit


def short_host_name() -> str:
    return socket.gethostname().partition(".")[0]


def _node_name(config: Config) -> str:
    try:
        return config.node or _listed_name(config) or check_name(short_host_name(), "host name")
    except ValueError as error:
        raise StartupError(f"{error}. Set `node` in the config") from None


def _listed_name(config: Config) -> str | None:
    """This machine's full name, if `[peers]` lists it by that name rather than by its short name.

    An entry counts if it equals the host name, or if it resolves to an address of this machine.
    """
    short, whole = short_host_name(), socket.gethostname().lower()
    if short in config.peers:
        return None
    names = [name for name in config.peers if name.lower().startswith(f"{short.lower()}.")]
    exact = next((name for name in names if name.lower() == whole), None)
    return exact or next((name for name in names if config.key_file and _is_at_home(config, name)), None)


def _is_at_home(config: Config, name: str) -> bool:
    for host in [host_port.host for host_port in config.peers[name]] or [name]:
        with contextlib.suppress(OSError, UnicodeError, RailDown):
            own = {nic.address for nic in list_nics() if not nic.ip.is_loopback and not nic.inner}
            if any(answer[4][0] in own for answer in socket.getaddrinfo(host, None)):
                return True
    return False


def _default_socket(config_path: Path | None) -> str:
    system = os.geteuid() == 0 or config_path == SYSTEM_CONFIG
    return SYSTEM_SOCKET if system else user_socket(os.environ, os.geteuid())
