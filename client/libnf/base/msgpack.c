#include "base/msgpack.h"

#include <string.h>

static void put(struct packer *out, const void *bytes, size_t size) {
    if (out->size + size <= out->capacity) memcpy(out->bytes + out->size, bytes, size);
    out->size += size;
}

/* Each type is written in its widest form, which any reader takes. */
static void put_head(struct packer *out, uint8_t mark, uint64_t number, int width) {
    uint8_t head[9] = {mark};
    for (int i = width; i > 0; i--, number >>= 8) head[i] = (uint8_t)number;
    put(out, head, 1 + (size_t)width);
}

void pack_map(struct packer *out, uint32_t pairs) { put_head(out, 0xDF, pairs, 4); }
void pack_array(struct packer *out, uint32_t items) { put_head(out, 0xDD, items, 4); }
void pack_integer(struct packer *out, int64_t value) { put_head(out, 0xD3, (uint64_t)value, 8); }
void pack_bool(struct packer *out, bool value) { put_head(out, value ? 0xC3 : 0xC2, 0, 0); }

void pack_text(struct packer *out, const char *text) {
    if (!text) {
        put_head(out, 0xC0, 0, 0);
        return;
    }
    put_head(out, 0xDB, strlen(text), 4);
    put(out, text, strlen(text));
}

void pack_bytes(struct packer *out, const void *bytes, size_t size) {
    put_head(out, 0xC6, size, 4);
    if (size) put(out, bytes, size);
}

void pack_real(struct packer *out, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    put_head(out, 0xCB, bits, 8);
}

enum type { INVALID, SCALAR, UNSIGNED, TEXT, BINARY, ARRAY, MAP };

/* The marks from 0xC0: each one's type, and the width of the number after it. Extensions are invalid. */
static const struct {
    uint8_t type, width;
} FORMS[32] = {
    [0x00] = {SCALAR, 0},   [0x02] = {SCALAR, 0},   [0x03] = {SCALAR, 0},   [0x04] = {BINARY, 1},
    [0x05] = {BINARY, 2},   [0x06] = {BINARY, 4},   [0x0A] = {SCALAR, 4},   [0x0B] = {SCALAR, 8},
    [0x0C] = {UNSIGNED, 1}, [0x0D] = {UNSIGNED, 2}, [0x0E] = {UNSIGNED, 4}, [0x0F] = {UNSIGNED, 8},
    [0x10] = {SCALAR, 1},   [0x11] = {SCALAR, 2},   [0x12] = {SCALAR, 4},   [0x13] = {SCALAR, 8},
    [0x19] = {TEXT, 1},     [0x1A] = {TEXT, 2},     [0x1B] = {TEXT, 4},     [0x1C] = {ARRAY, 2},
    [0x1D] = {ARRAY, 4},    [0x1E] = {MAP, 2},      [0x1F] = {MAP, 4},
};

/* `number` is the value, the length or the count. The bytes of a text or a binary are sure to follow. */
static enum type take_head(struct packed *in, uint64_t *number) {
    if (in->at == in->end) return INVALID;
    uint8_t mark = *in->at++;
    enum type type = mark < 0x80   ? UNSIGNED
                     : mark < 0x90 ? MAP
                     : mark < 0xA0 ? ARRAY
                     : mark < 0xC0 ? TEXT
                                   : SCALAR;
    *number = mark & (type == UNSIGNED ? 0x7F : type == TEXT ? 0x1F : 0x0F);
    if (0xC0 <= mark && mark < 0xE0) {
        int width = FORMS[mark - 0xC0].width;
        if (in->end - in->at < width) return INVALID;
        type = FORMS[mark - 0xC0].type;
        for (*number = 0; width; width--) *number = *number << 8 | *in->at++;
    }
    return (type == TEXT || type == BINARY) && *number > (uint64_t)(in->end - in->at) ? INVALID : type;
}

static bool skip(struct packed *in, uint64_t values) {
    for (uint64_t number; values; values--) {
        enum type type = take_head(in, &number);
        if (type == INVALID) return false;
        if (type == TEXT || type == BINARY) in->at += number;
        if (type == ARRAY || type == MAP) values += type == MAP ? 2 * number : number;
    }
    return true;
}

struct packed unpack_field(struct packed map, const char *key) {
    uint64_t pairs, length;
    if (take_head(&map, &pairs) != MAP) pairs = 0;
    for (; pairs && take_head(&map, &length) == TEXT; pairs--) {
        bool found = length == strlen(key) && !memcmp(map.at, key, length);
        map.at += length;
        if (found) return map;
        if (!skip(&map, 1)) break;
    }
    return (struct packed){0};
}

struct packed unpack_item(struct packed array, uint64_t index) {
    uint64_t items;
    bool found = take_head(&array, &items) == ARRAY && index < items && skip(&array, index);
    return found ? array : (struct packed){0};
}

bool unpack_integer(struct packed value, int64_t *integer) {
    uint64_t number;
    if (take_head(&value, &number) != UNSIGNED || number > INT64_MAX) return false;
    *integer = (int64_t)number;
    return true;
}

bool unpack_text(struct packed value, char *text, size_t room) {
    uint64_t length;
    if (take_head(&value, &length) != TEXT) return false;
    if (length >= room) length = room - 1;
    memcpy(text, value.at, length);
    text[length] = 0;
    return true;
}
