/* The arithmetic of atomics: which operations each type supports, and how they are applied to memory. */
#include "one_sided.h"

#include <complex.h>

#define OP(name) (1U << FI_##name)
#define OF_ALL                                                                                               \
    (OP(SUM) | OP(PROD) | OP(LOR) | OP(LAND) | OP(LXOR) | OP(ATOMIC_READ) | OP(ATOMIC_WRITE) | OP(CSWAP) |   \
     OP(CSWAP_NE))
#define OF_REALS (OF_ALL | OP(MIN) | OP(MAX) | OP(CSWAP_LE) | OP(CSWAP_LT) | OP(CSWAP_GE) | OP(CSWAP_GT))
#define OF_INTEGERS (OF_REALS | OP(BOR) | OP(BAND) | OP(BXOR) | OP(MSWAP))

/* Changes `*value`. No pointer need be aligned. */
typedef void combiner(enum fi_op op, void *value, const void *operand, const void *compare);

/* Each case computes the new value from the old value `x`, the operand `y` and the compare value `c`.
 * Integers are added and multiplied as `wide`, which is unsigned, so that overflow wraps. */
#define COMMON_CASES(type, wide)                                                                             \
    case FI_SUM: x = (type)((wide)x + (wide)y); break;                                                       \
    case FI_PROD: x = (type)((wide)x * (wide)y); break;                                                      \
    case FI_LOR: x = x || y; break;                                                                          \
    case FI_LAND: x = x && y; break;                                                                         \
    case FI_LXOR: x = !x != !y; break;                                                                       \
    case FI_ATOMIC_WRITE: x = y; break;                                                                      \
    case FI_CSWAP: x = c == x ? y : x; break;                                                                \
    case FI_CSWAP_NE:                                                                                        \
        x = c != x ? y : x;                                                                                  \
        break;
#define ORDERED_CASES                                                                                        \
    case FI_MIN: x = y < x ? y : x; break;                                                                   \
    case FI_MAX: x = y > x ? y : x; break;                                                                   \
    case FI_CSWAP_LE: x = c <= x ? y : x; break;                                                             \
    case FI_CSWAP_LT: x = c < x ? y : x; break;                                                              \
    case FI_CSWAP_GE: x = c >= x ? y : x; break;                                                             \
    case FI_CSWAP_GT:                                                                                        \
        x = c > x ? y : x;                                                                                   \
        break;
#define BITWISE_CASES                                                                                        \
    case FI_BOR: x |= y; break;                                                                              \
    case FI_BAND: x &= y; break;                                                                             \
    case FI_BXOR: x ^= y; break;                                                                             \
    case FI_MSWAP: x = (y & c) | (x & ~c); break;

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-narrowing-conversions)
#define COMBINER(name, type, wide, more_cases)                                                               \
    static void name(enum fi_op op, void *value, const void *operand, const void *compare) {                 \
        type x, y, c;                                                                                        \
        memcpy(&x, value, sizeof x);                                                                         \
        memcpy(&y, operand, sizeof y);                                                                       \
        memcpy(&c, compare, sizeof c);                                                                       \
        switch (op) {                                                                                        \
            COMMON_CASES(type, wide)                                                                         \
            more_cases;                                                                                      \
        default: break;                                                                                      \
        }                                                                                                    \
        memcpy(value, &x, sizeof x);                                                                         \
    }

COMBINER(of_int8, int8_t, uint64_t, ORDERED_CASES BITWISE_CASES)
COMBINER(of_uint8, uint8_t, uint64_t, ORDERED_CASES BITWISE_CASES)
COMBINER(of_int16, int16_t, uint64_t, ORDERED_CASES BITWISE_CASES)
COMBINER(of_uint16, uint16_t, uint64_t, ORDERED_CASES BITWISE_CASES)
COMBINER(of_int32, int32_t, uint64_t, ORDERED_CASES BITWISE_CASES)
COMBINER(of_uint32, uint32_t, uint64_t, ORDERED_CASES BITWISE_CASES)
COMBINER(of_int64, int64_t, uint64_t, ORDERED_CASES BITWISE_CASES)
COMBINER(of_uint64, uint64_t, uint64_t, ORDERED_CASES BITWISE_CASES)
COMBINER(of_float, float, float, ORDERED_CASES)
COMBINER(of_double, double, double, ORDERED_CASES)
COMBINER(of_long_double, long double, long double, ORDERED_CASES)
COMBINER(of_float_complex, float complex, float complex, )
COMBINER(of_double_complex, double complex, double complex, )
COMBINER(of_long_double_complex, long double complex, long double complex, )
// NOLINTEND(bugprone-macro-parentheses,bugprone-narrowing-conversions)

static const struct {
    combiner *combine;
    unsigned size, ops;
} TYPES[] = {
    [FI_INT8] = {of_int8, 1, OF_INTEGERS},
    [FI_UINT8] = {of_uint8, 1, OF_INTEGERS},
    [FI_INT16] = {of_int16, 2, OF_INTEGERS},
    [FI_UINT16] = {of_uint16, 2, OF_INTEGERS},
    [FI_INT32] = {of_int32, 4, OF_INTEGERS},
    [FI_UINT32] = {of_uint32, 4, OF_INTEGERS},
    [FI_INT64] = {of_int64, 8, OF_INTEGERS},
    [FI_UINT64] = {of_uint64, 8, OF_INTEGERS},
    [FI_FLOAT] = {of_float, sizeof(float), OF_REALS},
    [FI_DOUBLE] = {of_double, sizeof(double), OF_REALS},
    [FI_LONG_DOUBLE] = {of_long_double, sizeof(long double), OF_REALS},
    [FI_FLOAT_COMPLEX] = {of_float_complex, sizeof(float complex), OF_ALL},
    [FI_DOUBLE_COMPLEX] = {of_double_complex, sizeof(double complex), OF_ALL},
    [FI_LONG_DOUBLE_COMPLEX] = {of_long_double_complex, sizeof(long double complex), OF_ALL},
};

size_t atomic_size(enum action action, unsigned datatype, unsigned op) {
    if (datatype >= sizeof TYPES / sizeof *TYPES || op > FI_MSWAP || !(TYPES[datatype].ops >> op & 1))
        return 0;
    bool fits = action == COMPARE_ATOMIC ? op >= FI_CSWAP
                                         : op < FI_CSWAP && (op != FI_ATOMIC_READ || action == FETCH_ATOMIC);
    return fits ? TYPES[datatype].size : 0;
}

union element {
    uint8_t of1;
    uint16_t of2;
    uint32_t of4;
    uint64_t of8;
    long double complex largest;
};

/* Ranks of one node may map the same window, and update it with the processor's atomics. So the provider uses
 * those too, for every aligned element of up to 8 bytes. Other elements are protected by the domain's lock,
 * but only against operations that come through the provider. */
static bool is_word(const void *target, size_t size) { return size <= 8 && (uintptr_t)target % size == 0; }

static void load(union element *old, const void *target, size_t size) {
    switch (is_word(target, size) ? size : 0) {
    case 1: old->of1 = atomic_load((const _Atomic uint8_t *)target); break;
    case 2: old->of2 = atomic_load((const _Atomic uint16_t *)target); break;
    case 4: old->of4 = atomic_load((const _Atomic uint32_t *)target); break;
    case 8: old->of8 = atomic_load((const _Atomic uint64_t *)target); break;
    default: memcpy(old, target, size);
    }
}

/* Compare and swap. If the target no longer holds `old`, stores its current value in `old` and returns
 * false. */
static bool replace(void *target, union element *old, const union element *new, size_t size) {
    switch (is_word(target, size) ? size : 0) {
    case 1: return atomic_compare_exchange_strong((_Atomic uint8_t *)target, &old->of1, new->of1);
    case 2: return atomic_compare_exchange_strong((_Atomic uint16_t *)target, &old->of2, new->of2);
    case 4: return atomic_compare_exchange_strong((_Atomic uint32_t *)target, &old->of4, new->of4);
    case 8: return atomic_compare_exchange_strong((_Atomic uint64_t *)target, &old->of8, new->of8);
    default: memcpy(target, new, size); return true;
    }
}

void atomic_apply(const struct request *request, char *target, const char *operands, char *result) {
    size_t size = TYPES[request->datatype].size;
    const char *compares = request->action == COMPARE_ATOMIC ? operands + request->size : operands;
    for (size_t at = 0; at < request->size; at += size) {
        union element old = {0}, new;
        load(&old, target + at, size);
        for (bool done = request->op == FI_ATOMIC_READ; !done;
             done = replace(target + at, &old, &new, size)) {
            new = old;
            TYPES[request->datatype].combine(request->op, &new, operands + at, compares + at);
        }
        if (result) memcpy(result + at, &old, size);
    }
}
