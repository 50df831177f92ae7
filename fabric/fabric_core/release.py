"""The version of this build. Asking the installed metadata for it would slow every start by a tenth."""

from typing import Final

from fabric_core._version import version  # `make build` writes this module, from git

VERSION: Final[str] = version
