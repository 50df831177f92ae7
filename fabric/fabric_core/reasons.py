"""When a peer goes, all its links and addresses fail for one cause. A person needs to read that once."""

import re
from collections.abc import Iterable
from typing import Final

_FAILED_DIAL: Final = r'(cannot reach node "[^"]*") (.*?\)): (.*)'


def cause_of(reason: str) -> str:
    """Without the node and the address that a failed dial names."""
    match = re.fullmatch(_FAILED_DIAL, reason)
    return match[3] if match else reason


def condensed(reasons: Iterable[str]) -> list[str]:
    """Failed dials of one node for one cause become one, with all their addresses."""
    addresses: dict[tuple[str, str], list[str]] = {}
    for reason in dict.fromkeys(filter(None, reasons)):
        match = re.fullmatch(_FAILED_DIAL, reason)
        node, address, cause = match.groups() if match else ("", "", reason)
        addresses.setdefault((node, cause), []).append(address)
    return [
        f"{node} {' or '.join(at)}: {cause}" if node else cause for (node, cause), at in addresses.items()
    ]
