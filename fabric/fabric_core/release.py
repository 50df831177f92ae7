"""The version of this build. Reading it from the installed metadata would slow every start by a tenth."""

from typing import Final

from fabric_core._version import version  # `make build` writes this module, from git

VERSION: Final[str] = version
