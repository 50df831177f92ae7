/* An endpoint's address in 56 bytes. The first 54 hold its port's `node/name`. The last two hold the
 * endpoint's number, and which of three forms the text has:
 *
 * - PLAIN: the text as it is. If it does not fit, port.c has already shortened the name to `digest.rank`.
 * - PACKED: the node's name, the digest and the rank, as the digits of one large number. This fits a node's
 *   name of up to 64 characters, and so every host name.
 * - DIGESTED: a digest in place of a longer node's name. The reader finds the name among its daemon's
 *   peers. */
#include "address.h"
#include "job.h"
#include "wire.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum form { PLAIN, PACKED, DIGESTED };
enum { TEXT_SIZE = ADDRESS_SIZE - 2, PACKED_NODE = 64, JOBS = 1 << 24, RANKS = 1 << 21 };

static const char DIGITS[] = "\0ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-";
/* BASE to the power PACKED_NODE, times JOBS, times RANKS, fits in TEXT_SIZE bytes. */
enum { BASE = sizeof DIGITS - 1 };

static const char DIGEST_MARK = '#';
const char ANY_ADDRESS[ADDRESS_SIZE] = "*/*";

/* `number` is a little-endian integer of TEXT_SIZE bytes. `push` appends a digit, and `pop` removes the
 * last. */
static void push(uint8_t *number, uint64_t digit, uint64_t base) {
    for (size_t i = 0; i < TEXT_SIZE; i++, digit >>= 8) {
        digit += number[i] * base;
        number[i] = (uint8_t)digit;
    }
}

static uint64_t pop(uint8_t *number, uint64_t base) {
    uint64_t rest = 0;
    for (size_t i = TEXT_SIZE; i--; rest %= base) {
        rest = rest << 8 | number[i];
        number[i] = (uint8_t)(rest / base);
    }
    return rest;
}

static uint64_t digest(const char *node) { return hash_text(node, name_length(node), 0); }

bool address_is_plain(const char *text) { return strlen(text) <= TEXT_SIZE; }

static enum form encode(const char *text, uint8_t *bytes) {
    if (address_is_plain(text)) {
        memcpy(bytes, text, strlen(text) + 1);
        return PLAIN;
    }
    size_t length = name_length(text);
    char *dot;
    uint64_t job = strtoul(text + length + 1, &dot, 16), rank = strtoul(dot + 1, NULL, 10);
    if (length > PACKED_NODE || rank >= RANKS) {
        (void)snprintf((char *)bytes, TEXT_SIZE, "%c%016" PRIx64 "%s", DIGEST_MARK, digest(text),
                       text + length);
        return DIGESTED;
    }
    while (length) push(bytes, (uint64_t)(strchr(DIGITS + 1, text[--length]) - DIGITS), BASE);
    push(bytes, job, JOBS);
    push(bytes, rank, RANKS);
    return PACKED;
}

void address_write(const char *text, int64_t number, void *address, size_t room) {
    uint8_t bytes[ADDRESS_SIZE] = {0};
    int64_t tail = (int64_t)encode(text, bytes) * MAX_ENDPOINTS + number;
    bytes[TEXT_SIZE] = (uint8_t)tail;
    bytes[TEXT_SIZE + 1] = (uint8_t)(tail >> 8);
    if (room) memcpy(address, bytes, room < ADDRESS_SIZE ? room : ADDRESS_SIZE);
}

static bool is_address(const char *text) {
    const char *slash = text + name_length(text);
    return slash > text && *slash == '/' && slash[1] && !slash[1 + name_length(slash + 1)];
}

int64_t address_read(const void *address, char text[MAX_ADDRESS + 1]) {
    uint8_t bytes[ADDRESS_SIZE];
    memcpy(bytes, address, ADDRESS_SIZE);
    int tail = bytes[TEXT_SIZE] | bytes[TEXT_SIZE + 1] << 8, form = tail / MAX_ENDPOINTS;
    if (form == PACKED) {
        uint64_t rank = pop(bytes, RANKS), job = pop(bytes, JOBS);
        char node[PACKED_NODE + 1] = "";
        for (size_t i = 0; i < PACKED_NODE; i++) node[i] = DIGITS[pop(bytes, BASE)];
        (void)snprintf(text, MAX_ADDRESS + 1, "%s/%06" PRIx64 ".%" PRIu64, node, job, rank);
    } else {
        (void)snprintf(text, MAX_ADDRESS + 1, "%.*s", TEXT_SIZE, (const char *)bytes);
    }
    bool marked = form == DIGESTED && *text == DIGEST_MARK;
    return form <= DIGESTED && is_address(text + marked) ? tail % MAX_ENDPOINTS : -1;
}

static void ask_for_status(struct control *control) {
    enum { STATUS_TIMEOUT = 60000000 }; /* microseconds */
    uint8_t bytes[32];
    struct packer request = {bytes, sizeof bytes, 0};
    pack_map(&request, 1);
    pack_text(pack_key(&request, "op"), "status");
    control_init(control, STATUS_TIMEOUT, NULL);
    if (!control_find(control) && !control_connect(control, control->path) &&
        !control_send(control, bytes, request.size))
        control_receive(control);
    control_close(control);
}

bool address_resolve(char text[MAX_ADDRESS + 1], struct control *control) {
    if (*text != DIGEST_MARK) return true;
    if (!control->patience) ask_for_status(control);
    char *name, node[MAX_NAME + 1], whole[MAX_ADDRESS + 1];
    uint64_t wanted = strtoull(text + 1, &name, 16);
    struct packed entry = unpack_field(control->message, "ok"), peers = unpack_field(entry, "peers");
    for (uint64_t i = 0; unpack_text(unpack_field(entry, "node"), node, sizeof node);
         entry = unpack_item(peers, i++))
        if (digest(node) == wanted) {
            (void)snprintf(whole, sizeof whole, "%s%s", node, name);
            memcpy(text, whole, sizeof whole);
            return true;
        }
    return false;
}
