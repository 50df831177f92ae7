"""The layouts of the predefined datatypes, and the type codes that name them."""

from __future__ import annotations

import sys
from struct import calcsize

from nodefabric.MPI._typemap import Typemap, basic, composed

_WORD = calcsize("l")
_LONG_DOUBLE = 16  # on every 64-bit Linux
_NATIVE_ORDER = "@=|" + ("<" if sys.byteorder == "little" else ">!")

# Type character, NumPy's code, and the datatypes with that layout. A code maps to its first datatype.
_TABLE = [
    ("b", "i1", "SIGNED_CHAR INT8_T INTEGER1"),
    ("h", "i2", "SHORT INT16_T INTEGER2 LOGICAL2"),
    ("i", "i4", "INT INT32_T INTEGER INTEGER4 LOGICAL LOGICAL4"),
    ("l", f"i{_WORD}", "LONG INT64_T INTEGER8 LOGICAL8"),
    ("q", "i8", "LONG_LONG"),
    ("p", "i8", "AINT OFFSET COUNT"),
    ("B", "u1", "UNSIGNED_CHAR UINT8_T BYTE PACKED"),
    ("H", "u2", "UNSIGNED_SHORT UINT16_T"),
    ("I", "u4", "UNSIGNED UINT32_T"),
    ("L", f"u{_WORD}", "UNSIGNED_LONG UINT64_T"),
    ("Q", "u8", "UNSIGNED_LONG_LONG"),
    ("e", "f2", "FLOAT16_T REAL2"),
    ("f", "f4", "FLOAT REAL REAL4"),
    ("d", "f8", "DOUBLE DOUBLE_PRECISION REAL8"),
    ("g", f"f{_LONG_DOUBLE}", "LONG_DOUBLE"),
    ("F", "c8", "C_FLOAT_COMPLEX CXX_FLOAT_COMPLEX COMPLEX COMPLEX8"),
    ("D", "c16", "C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX COMPLEX16"),
    ("G", f"c{2 * _LONG_DOUBLE}", "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX"),
    ("?", "b1", "C_BOOL CXX_BOOL LOGICAL1"),
    ("c", "i1", "CHAR CHARACTER"),
    ("U", "u4", "WCHAR"),
]
_PAIRS = {f"{value}_INT": value for value in ("SHORT", "INT", "LONG", "FLOAT", "DOUBLE", "LONG_DOUBLE")}
_SYNONYMS = {"Zf": "F", "Zd": "D", "Zg": "G", "n": "p", "N": "L", "P": "L", "S": "c", "s": "c", "S1": "c"}
_SYNONYMS |= {"1s": "c", "u": "U", "w": "U", "1w": "U", "U1": "U"}

PREDEFINED: dict[str, Typemap] = {}
BY_CODE: dict[str, Typemap] = {}


def _define(name: str, typemap: Typemap) -> Typemap:
    typemap.name, typemap.committed, typemap.unit = f"MPI_{name}", True, typemap
    return PREDEFINED.setdefault(name, typemap)


for _char, _code, _names in _TABLE:
    _size = int(_code[1:])
    for _name in _names.split():
        _typemap = _define(_name, basic(_code, _char, _size, _size // 2 if _code[0] == "c" else _size))
        BY_CODE.setdefault(_char, _typemap)
        BY_CODE.setdefault(_code, _typemap)
for _name, _value in _PAIRS.items():
    _first = PREDEFINED[_value]
    _define(_name, composed([(1, 0, _first), (1, max(_first.size, 4), PREDEFINED["INT"])]))
BY_CODE |= {synonym: BY_CODE[char] for synonym, char in _SYNONYMS.items()}


def typemap_of(code: str) -> Typemap:
    """The type that a code of the `struct` module or of NumPy names."""
    if (typemap := BY_CODE.get(code.lstrip("@=|<>!"))) is None:
        raise KeyError(f"no datatype has the code {code!r}; name one, as in [buffer, MPI.BYTE]")
    if code[0] in "<>!" and code[0] not in _NATIVE_ORDER:
        raise BufferError(f"{code!r} is not in this machine's byte order; convert it, or name a datatype")
    return typemap
