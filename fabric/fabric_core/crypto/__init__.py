"""Encryption of links: the cluster keys, the Noise handshake, and the ciphers that follow it.

Only the handshake uses the `cryptography` package. It is slow to import, so nothing imports it until a link
is to be encrypted.
"""
