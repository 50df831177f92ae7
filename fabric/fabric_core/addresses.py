"""Names of nodes and endpoints, and the addresses made of them."""

import re

from fabric_core.limits import MAX_NAME

_NAME = re.compile(rf"[A-Za-z0-9._-]{{1,{MAX_NAME}}}")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def check_name(text: str, what: str = "name") -> str:
    """Return `text`, or raise if it cannot name a node or an endpoint."""
    if not isinstance(text, str):
        raise TypeError(f"the {what} must be a str, not {type(text).__name__}")
    if not is_name(text):
        shown = repr(text) if len(text) <= MAX_NAME else f"of {len(text)} characters"
        raise ValueError(f"bad {what} {shown}: use 1 to {MAX_NAME} of A-Z, a-z, 0-9, '.', '_' and '-'")
    return text


def split_address(address: str, home: str) -> tuple[str, str]:
    """The node and the name in `node/name`. A bare name is on the node `home`."""
    node, slash, name = address.rpartition("/")
    return check_name(node, "node name") if slash else home, check_name(name, "endpoint name")
