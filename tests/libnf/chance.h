/* Seeded chance for the tests, and allocations that fail by it. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

extern uint64_t chance_state;
extern int failing_percent;

int64_t below(int64_t limit);

#define CHECK(condition)                                                                                     \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);                                  \
            abort();                                                                                         \
        }                                                                                                    \
    } while (0)
