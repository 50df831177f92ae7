"""The client's half of the protocol: requests, contacts and matching."""
