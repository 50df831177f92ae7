"""Shortens the reasons of failed dials. When a peer goes, all of its addresses fail for the same cause."""

import re
from collections.abc import Iterable
from typing import Final

_FAILED_DIAL: Final = r'(cannot reach node "[^"]*") (.*?\)): (.*)'


def cause_of(reason: str) -> str:
    """Strip the node and the address from the reason of a failed dial."""
    match = re.fullmatch(_FAILED_DIAL, reason)
    return match[3] if match else reason


def condensed(reasons: Iterable[str]) -> list[str]:
    """Merge the failed dials that have the same node and cause into one reason, with all the addresses."""
    addresses: dict[tuple[str, str], list[str]] = {}
    for reason in dict.fromkeys(filter(None, reasons)):
        match = re.fullmatch(_FAILED_DIAL, reason)
        node, address, cause = match.groups() if match else ("", "", reason)
        addresses.setdefault((node, cause), []).append(address)
    return [
        f"{node} {' or '.join(at)}: {cause}" if node else cause for (node, cause), at in addresses.items()
    ]
