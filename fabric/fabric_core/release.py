"""The number of this release. Asking the installed metadata for it would slow every start by a tenth."""

from typing import Final

VERSION: Final = "0.1.0"
