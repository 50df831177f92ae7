"""The release that this daemon runs."""

from importlib.metadata import version
from typing import Final

VERSION: Final = version("nodefabric")  # read now: an upgrade changes the file under a running daemon
