"""The predefined datatypes, under all their names."""

from nodefabric.MPI import _basic_types, _datatype


def _named(name: str) -> _datatype.Datatype:
    return _datatype.Datatype._define(name, _basic_types.PREDEFINED[name])


CHAR = _named("CHAR")
WCHAR = _named("WCHAR")
BYTE = _named("BYTE")
PACKED = _named("PACKED")
AINT = _named("AINT")
OFFSET = _named("OFFSET")
COUNT = _named("COUNT")

SIGNED_CHAR = _named("SIGNED_CHAR")
SHORT = SIGNED_SHORT = _named("SHORT")
INT = SIGNED_INT = _named("INT")
LONG = SIGNED_LONG = _named("LONG")
LONG_LONG = SIGNED_LONG_LONG = _named("LONG_LONG")
UNSIGNED_CHAR = _named("UNSIGNED_CHAR")
UNSIGNED_SHORT = _named("UNSIGNED_SHORT")
UNSIGNED = UNSIGNED_INT = _named("UNSIGNED")
UNSIGNED_LONG = _named("UNSIGNED_LONG")
UNSIGNED_LONG_LONG = _named("UNSIGNED_LONG_LONG")
INT8_T = SINT8_T = _named("INT8_T")
INT16_T = SINT16_T = _named("INT16_T")
INT32_T = SINT32_T = _named("INT32_T")
INT64_T = SINT64_T = _named("INT64_T")
UINT8_T = _named("UINT8_T")
UINT16_T = _named("UINT16_T")
UINT32_T = _named("UINT32_T")
UINT64_T = _named("UINT64_T")

FLOAT16_T = _named("FLOAT16_T")
FLOAT = FLOAT32_T = _named("FLOAT")
DOUBLE = FLOAT64_T = _named("DOUBLE")
LONG_DOUBLE = _named("LONG_DOUBLE")
C_BOOL = BOOL = _named("C_BOOL")
C_FLOAT_COMPLEX = C_COMPLEX = _named("C_FLOAT_COMPLEX")
C_DOUBLE_COMPLEX = _named("C_DOUBLE_COMPLEX")
C_LONG_DOUBLE_COMPLEX = _named("C_LONG_DOUBLE_COMPLEX")
CXX_BOOL = _named("CXX_BOOL")
CXX_FLOAT_COMPLEX = _named("CXX_FLOAT_COMPLEX")
CXX_DOUBLE_COMPLEX = _named("CXX_DOUBLE_COMPLEX")
CXX_LONG_DOUBLE_COMPLEX = _named("CXX_LONG_DOUBLE_COMPLEX")

SHORT_INT = _named("SHORT_INT")
INT_INT = TWOINT = _named("INT_INT")
LONG_INT = _named("LONG_INT")
FLOAT_INT = _named("FLOAT_INT")
DOUBLE_INT = _named("DOUBLE_INT")
LONG_DOUBLE_INT = _named("LONG_DOUBLE_INT")

CHARACTER = _named("CHARACTER")
LOGICAL = F_BOOL = _named("LOGICAL")
INTEGER = F_INT = _named("INTEGER")
REAL = F_FLOAT = _named("REAL")
DOUBLE_PRECISION = F_DOUBLE = _named("DOUBLE_PRECISION")
COMPLEX = F_COMPLEX = F_FLOAT_COMPLEX = _named("COMPLEX")
DOUBLE_COMPLEX = F_DOUBLE_COMPLEX = _named("DOUBLE_COMPLEX")
LOGICAL1 = _named("LOGICAL1")
LOGICAL2 = _named("LOGICAL2")
LOGICAL4 = _named("LOGICAL4")
LOGICAL8 = _named("LOGICAL8")
INTEGER1 = _named("INTEGER1")
INTEGER2 = _named("INTEGER2")
INTEGER4 = _named("INTEGER4")
INTEGER8 = _named("INTEGER8")
REAL2 = _named("REAL2")
REAL4 = _named("REAL4")
REAL8 = _named("REAL8")
COMPLEX8 = _named("COMPLEX8")
COMPLEX16 = _named("COMPLEX16")

# The standard lets these be absent.
BFLOAT16_T = LOGICAL16 = INTEGER16 = REAL16 = COMPLEX4 = COMPLEX32 = _datatype.DATATYPE_NULL
