"""The sizes on which both ends of an encrypted link agree."""

from typing import Final

KEY_SIZE: Final = 32
NONCE: Final = 12
TAG: Final = 16
WORD: Final = 8
MAX_RECORD: Final = 65535  # with its tag; Noise allows no longer message
DATAGRAM_TRAILER: Final = TAG + WORD  # the word is the datagram's counter
# Records of full size make 2**32 blocks under one key, well inside AES-GCM's limit (RFC 8446, 5.5).
KEY_LIFETIME: Final = 1 << 20
