"""Encryption of links.

- `keyring` holds the cluster keys, and `strength` estimates whether one could be guessed.
- `policy` decides whether a link is encrypted.
- `noise` is the handshake, and `cipher` encrypts the records that follow it.

Only `noise` uses the `cryptography` package. That is slow to import, so nothing imports `noise` until a link
is to be encrypted.
"""
