/* As much of MessagePack as the control socket needs. Neither half allocates. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* `size` goes on counting beyond `capacity`, so one check at the end finds an overflow. */
struct packer {
    uint8_t *bytes;
    size_t capacity, size;
};

void pack_map(struct packer *out, uint32_t pairs);
void pack_array(struct packer *out, uint32_t items);
void pack_text(struct packer *out, const char *text); /* nil for NULL */
void pack_bytes(struct packer *out, const void *bytes, size_t size);
void pack_integer(struct packer *out, int64_t value);
void pack_real(struct packer *out, double value);
void pack_bool(struct packer *out, bool value);

static inline struct packer *pack_key(struct packer *out, const char *key) {
    pack_text(out, key);
    return out;
}

/* The bytes from one value on. With none, it is a value that is missing, and every read of it fails. */
struct packed {
    const uint8_t *at, *end;
};

struct packed unpack_field(struct packed map, const char *key);
struct packed unpack_item(struct packed array, uint64_t index);
bool unpack_integer(struct packed value, int64_t *integer);     /* one that is not negative */
bool unpack_text(struct packed value, char *text, size_t room); /* cut short to fit */
