"""`support`: the config in force, and the latest log lines, of which the daemon keeps its own copy."""

import logging
import re
from collections import deque
from pathlib import Path
from typing import Final

import msgspec

from fabric_core.config import Config
from fabric_core.control import Body
from fabricd.server import Caller

LINES: Final = 1000
LONGEST: Final = 2000  # characters in one line


class Support(logging.Handler):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config
        self._lines: deque[str] = deque(maxlen=LINES)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logging.getLogger().addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record)[:LONGEST].encode(errors="backslashreplace").decode())

    async def support(self, caller: Caller, request: Body) -> Body:
        mapped = re.findall(
            r"/.*/lib(?:ibverbs|.*-rdmav|mlx).*", Path("/proc/self/maps").read_text(errors="replace")
        )
        return {
            "config": msgspec.to_builtins(self._config),
            "log": list(self._lines),
            "verbs_libraries": sorted(set(mapped)),  # their names tell rdma-core's release
        }
