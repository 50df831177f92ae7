"""What a rail asks of its links, and what two rails' wishes come to."""

from typing import Final, Literal

Policy = Literal["required", "preferred", "off"]

REQUIRED: Final = "required"
PREFERRED: Final = "preferred"
OFF: Final = "off"


def compatible(one: Policy, other: Policy) -> bool:
    return {one, other} != {REQUIRED, OFF}


def encrypts(one: Policy, other: Policy) -> bool:
    return OFF not in (one, other)
