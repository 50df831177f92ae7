"""Whether a key could be guessed. A handshake shows its fingerprint, so guesses can be tried offline."""

import math
import re
import zlib
from typing import Final

ENOUGH_BITS: Final = 224  # Noise asks for 256, but reading a key strips white space from its ends
# The first alphabet that matches the key says how many bits each byte can hold.
ALPHABETS: Final = (
    (rb"[0-9]+", math.log2(10)),
    (rb"[0-9a-fA-F\s:-]+", 4.0),
    (rb"[\w+/=\r\n-]+", 6.0),
    (rb"[\s!-~]+", math.log2(95)),
    (rb"(?s).+", 8.0),
)
BITS_OF_PROSE: Final = 2.0


def is_guessable(key: bytes) -> bool:
    """Estimate from a key's form whether it is too short, made of words, or repetitive."""
    bits = next(bits for alphabet, bits in ALPHABETS if re.fullmatch(alphabet, key))
    in_words = sum(map(len, re.findall(rb"[A-Za-z][a-z]{2,}|[A-Z]{4,}| ", key)))
    if bits > 4 and in_words > 0.8 * len(key):
        bits = BITS_OF_PROSE
    return min(len(key) * bits, 8 * len(zlib.compress(key, 9, -zlib.MAX_WBITS))) < ENOUGH_BITS
