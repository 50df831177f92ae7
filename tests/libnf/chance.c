#include "chance.h"
#include "base/list.h"

uint64_t chance_state;
int failing_percent;

int64_t below(int64_t limit) { return (int64_t)(hash_mix(hash_mix(++chance_state)) % (uint64_t)limit); }

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);

/* AddressSanitizer takes seconds over a huge block, so those always fail. */
static bool fails(size_t size) { return size > 1 << 28 || (failing_percent && below(100) < failing_percent); }
void *__wrap_malloc(size_t size) { return fails(size) ? NULL : __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return fails(size) ? NULL : __real_calloc(count, size); }
