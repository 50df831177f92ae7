"""The daemon's config file. `model` lists the keys, `values` reads one value, and `parse` the file."""

from fabric_core.config.model import DEFAULT_PORT, IP_KINDS, VERBS_KINDS, Config, RailConfig
from fabric_core.config.parse import parse_config
from fabric_core.config.values import ConfigError, HostPort

__all__ = [
    "DEFAULT_PORT",
    "IP_KINDS",
    "VERBS_KINDS",
    "Config",
    "ConfigError",
    "HostPort",
    "RailConfig",
    "parse_config",
]
