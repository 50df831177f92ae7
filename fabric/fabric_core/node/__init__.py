"""The daemon's half of the protocol: lives, credits and transfers."""
