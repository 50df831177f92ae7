"""Keeps the cluster's keys, and whatever else was pasted into a config, out of a support bundle."""

import contextlib
import os
import re
import tomllib
from collections.abc import Iterable
from typing import Any, Final

import tomli_w

from fabric_core.addresses import is_name
from fabric_core.config import DEFAULT_PORT, ConfigError
from fabric_core.config.parse import RAIL_KEYS, TOP_KEYS
from fabric_core.config.values import host_port
from fabric_core.limits import MAX_KEY

REMOVED: Final = "(removed)"
# What `fabricctl keygen` writes. It catches a quoted key even if the caller may not read the key's file.
LIKE_A_KEY: Final = r"[0-9a-fA-F]{32,}"
LIKE_A_NAME: Final = re.compile(r"[A-Za-z_-]{1,24}")  # a misspelt setting is worth showing
# How the daemon's complaints about a config begin. The rest of such a line quotes the config.
COMPLAINTS: Final = (r"not valid TOML: .*?\):", "unknown key", r"\w =(?= .*: )", r"key_file(?= [^/=])")
LEAST_PART: Final = 12  # a line of a secret is removed from any text if it has at least so many characters


class Redactor:
    """Learns the secrets from the config and from `status`, and then removes them from any text."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._fingerprints: dict[str, str] = {}

    def config(self, text: str) -> str:
        """The config without comments, and without the values of settings that the daemon does not know."""
        try:
            table = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            for path in re.findall(r"""key_file\s*=.*""", text):
                self.key_files(re.findall(r"""["']([^"']+)["']""", path))
            position = re.search(r"line \d+, column \d+", str(error))
            return f"# Left out, since it is not valid TOML at {position[0] if position else 'its end'}.\n"
        self.key_files(map(str, _each(table.get("key_file", []))))
        kept = self._known(table, TOP_KEYS)
        if "rail" in table:
            rails = _each(table["rail"])
            kept["rail"] = [self._known(rail, RAIL_KEYS) for rail in rails if isinstance(rail, dict)]
        # A line pasted at the end of the file usually lands in this table.
        if isinstance(peers := table.get("peers"), dict):
            kept["peers"] = {name: _addresses(entry) for name, entry in peers.items() if is_name(name)}
        return tomli_w.dumps(kept)

    def key_files(self, paths: Iterable[str]) -> None:
        for path in paths:
            if not path.startswith(("/", "~", ".")) and not os.path.exists(path):
                self._hide(path)  # it may be the key itself
            elif os.path.isfile(path := os.path.expanduser(path)):
                with contextlib.suppress(OSError), open(path, errors="replace") as file:
                    self._hide(file.read(MAX_KEY))

    def fingerprints(self, status: dict[str, Any]) -> None:
        """Have each key's fingerprint replaced by a number, since it would let a weak key be guessed."""
        for node in (status, *status["peers"]):
            for fingerprint in node.get("keys", ()):
                self._fingerprints.setdefault(fingerprint, f"key-{len(self._fingerprints) + 1}")

    def clean(self, text: str) -> str:
        text = re.sub(LIKE_A_KEY, REMOVED, text)
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, REMOVED)
        for fingerprint, name in self._fingerprints.items():
            text = text.replace(fingerprint, name)
        return text

    def clean_log(self, text: str) -> str:
        return self.clean(re.sub(f"({'|'.join(COMPLAINTS)}) .*", rf"\1 {REMOVED}", text))

    def _known(self, table: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
        known = set(keys)
        names = filter(LIKE_A_NAME.fullmatch, table)
        return {name: table[name] if name in known else REMOVED for name in names}

    def _hide(self, secret: str) -> None:
        parts = {secret.strip(), *(line.strip() for line in secret.splitlines())}
        self._secrets |= {part for part in parts if len(part) >= LEAST_PART}


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _addresses(entry: Any) -> Any:
    try:
        for address in _each(entry):
            host_port(address, DEFAULT_PORT)
    except ConfigError:
        return REMOVED
    return entry
