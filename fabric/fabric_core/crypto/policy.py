"""A rail's encryption policy, and what the policies of a link's two ends decide together."""

from typing import Final, Literal

Policy = Literal["required", "preferred", "off"]

REQUIRED: Final = "required"
PREFERRED: Final = "preferred"
OFF: Final = "off"


def compatible(one: Policy, other: Policy) -> bool:
    return {one, other} != {REQUIRED, OFF}


def encrypts(one: Policy, other: Policy) -> bool:
    return OFF not in (one, other)
