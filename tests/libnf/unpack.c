/* Reads a reply from its input, whole, cut short at every place, and with every byte changed. */
#include "base/msgpack.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* From a block of just that size, so that the sanitizer sees any step beyond it. */
static bool read_reply(const uint8_t *bytes, size_t size, char text[8], int64_t *number) {
    uint8_t *exact = memcpy(malloc(size), bytes, size);
    struct packed ok = unpack_field((struct packed){exact, exact + size}, "ok");
    bool read =
        unpack_text(unpack_field(ok, "text"), text, 8) && unpack_integer(unpack_field(ok, "number"), number);
    free(exact);
    return read;
}

int main(void) {
    uint8_t bytes[4096];
    size_t size = fread(bytes, 1, sizeof bytes, stdin);
    char text[8];
    int64_t number;
    for (size_t at = 0; at < size; at++) {
        if (read_reply(bytes, at, text, &number)) return 1;
        for (int change = 0; change < 256; change++, bytes[at]++) read_reply(bytes, size, text, &number);
    }
    return !read_reply(bytes, size, text, &number) || printf("%s %" PRId64, text, number) < 0;
}
