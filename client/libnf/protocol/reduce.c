/* The usual reductions on the usual types. Integers wrap, and a NaN wins a maximum or minimum, as in
 * NumPy. */
#include "nf.h"

#include <string.h>

enum { BLOCK = 64 };

/* Blocks are copied to locals, which cannot overlap and need no alignment, so the loop becomes vector
 * code. */
#define REDUCER(name, type, result)                                                                          \
    static inline type name##_of(type a, type b) { return (type)(result); }                                  \
    static void name(const char *left, char *right, int64_t size) {                                          \
        type a[BLOCK / sizeof(type)], b[BLOCK / sizeof(type)];                                               \
        for (; size >= BLOCK; size -= BLOCK, left += BLOCK, right += BLOCK) {                                \
            memcpy(a, left, BLOCK);                                                                          \
            memcpy(b, right, BLOCK);                                                                         \
            _Pragma("GCC unroll 4") for (size_t i = 0; i < BLOCK / sizeof *a; i++) b[i] =                    \
                name##_of(a[i], b[i]);                                                                       \
            memcpy(right, b, BLOCK);                                                                         \
        }                                                                                                    \
        for (int64_t at = 0; at + (int64_t)sizeof *a <= size; at += sizeof *a) {                             \
            memcpy(a, left + at, sizeof *a);                                                                 \
            memcpy(b, right + at, sizeof *b);                                                                \
            *b = name##_of(*a, *b);                                                                          \
            memcpy(right + at, b, sizeof *b);                                                                \
        }                                                                                                    \
    }

#define INTEGERS(bytes, bits)                                                                                \
    REDUCER(sum_u##bytes, uint##bits##_t, a + b)                                                             \
    REDUCER(prod_u##bytes, uint##bits##_t, 1U * a * b)                                                       \
    REDUCER(max_u##bytes, uint##bits##_t, a > b ? a : b)                                                     \
    REDUCER(min_u##bytes, uint##bits##_t, a < b ? a : b)                                                     \
    REDUCER(max_i##bytes, int##bits##_t, a > b ? a : b)                                                      \
    REDUCER(min_i##bytes, int##bits##_t, a < b ? a : b)                                                      \
    REDUCER(land_u##bytes, uint##bits##_t, (a != 0) & (b != 0))                                              \
    REDUCER(lor_u##bytes, uint##bits##_t, (a | b) != 0)

#define FLOATS(bytes, type)                                                                                  \
    REDUCER(sum_f##bytes, type, a + b)                                                                       \
    REDUCER(prod_f##bytes, type, (a) * (b))                                                                  \
    REDUCER(max_f##bytes, type, ((a > b) | (a != a)) ? a : b)                                                \
    REDUCER(min_f##bytes, type, ((a < b) | (a != a)) ? a : b)

INTEGERS(1, 8)
INTEGERS(4, 32)
INTEGERS(8, 64)
FLOATS(4, float)
FLOATS(8, double)
REDUCER(band, uint8_t, (a) & (b))
REDUCER(bor, uint8_t, a | b)
REDUCER(bxor, uint8_t, a ^ b)

static const struct {
    const char *operation, *types;
    nf_reducer *reduce;
} REDUCERS[] = {
    {"sum", "i1 u1", sum_u1},
    {"sum", "i4 u4", sum_u4},
    {"sum", "i8 u8", sum_u8},
    {"sum", "f4 c8", sum_f4},
    {"sum", "f8 c16", sum_f8},
    {"prod", "i1 u1", prod_u1},
    {"prod", "i4 u4", prod_u4},
    {"prod", "i8 u8", prod_u8},
    {"prod", "f4", prod_f4},
    {"prod", "f8", prod_f8},
    {"max", "u1", max_u1},
    {"max", "u4", max_u4},
    {"max", "u8", max_u8},
    {"max", "i1", max_i1},
    {"max", "i4", max_i4},
    {"max", "i8", max_i8},
    {"max", "f4", max_f4},
    {"max", "f8", max_f8},
    {"min", "u1", min_u1},
    {"min", "u4", min_u4},
    {"min", "u8", min_u8},
    {"min", "i1", min_i1},
    {"min", "i4", min_i4},
    {"min", "i8", min_i8},
    {"min", "f4", min_f4},
    {"min", "f8", min_f8},
    {"land", "b1 i1 u1", land_u1},
    {"land", "i4 u4", land_u4},
    {"land", "i8 u8", land_u8},
    {"lor", "b1 i1 u1", lor_u1},
    {"lor", "i4 u4", lor_u4},
    {"lor", "i8 u8", lor_u8},
    {"band", "i1 u1 i2 u2 i4 u4 i8 u8", band},
    {"bor", "i1 u1 i2 u2 i4 u4 i8 u8", bor},
    {"bxor", "i1 u1 i2 u2 i4 u4 i8 u8", bxor},
};

nf_reducer *nf_reducer_for(const char *operation, const char *type) {
    for (size_t i = 0; i < sizeof REDUCERS / sizeof *REDUCERS; i++)
        if (!strcmp(REDUCERS[i].operation, operation) && strstr(REDUCERS[i].types, type))
            return REDUCERS[i].reduce;
    return NULL;
}
