/* An address as the MPI libraries carry it. It is the text `node/name` if that fits. A longer one, as with a
 * host name of 63 characters, is a mark and then a number whose digits are the text's characters. */
#include "provider.h"

static const char DIGITS[] = "\0ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-/";
enum { BASE = sizeof DIGITS - 1, PACKED = 0xFF }; /* BASE to the power MAX_ADDRESS fits in 63 bytes */

void address_write(const char *text, void *address, size_t room) {
    uint8_t bytes[ADDRESS_SIZE] = {PACKED};
    size_t length = strlen(text);
    if (length <= ADDRESS_SIZE) memcpy(bytes, text, length < ADDRESS_SIZE ? length + 1 : ADDRESS_SIZE);
    for (size_t left = length > ADDRESS_SIZE ? length : 0; left; left--) {
        const char *digit = strchr(DIGITS + 1, text[left - 1]);
        size_t carry = digit ? (size_t)(digit - DIGITS) : 0;
        for (size_t i = 1; i < ADDRESS_SIZE; i++, carry >>= 8) {
            carry += (size_t)bytes[i] * BASE;
            bytes[i] = (uint8_t)carry;
        }
    }
    if (room) memcpy(address, bytes, room < ADDRESS_SIZE ? room : ADDRESS_SIZE);
}

void address_read(const void *address, char text[MAX_ADDRESS + 1]) {
    uint8_t bytes[ADDRESS_SIZE];
    memcpy(bytes, address, ADDRESS_SIZE);
    memset(text, 0, MAX_ADDRESS + 1);
    if (bytes[0] != PACKED) {
        memcpy(text, bytes, ADDRESS_SIZE);
        return;
    }
    for (size_t at = 0; at < MAX_ADDRESS; at++) {
        size_t rest = 0;
        for (size_t i = ADDRESS_SIZE - 1; i; i--) {
            rest = rest << 8 | bytes[i];
            bytes[i] = (uint8_t)(rest / BASE);
            rest %= BASE;
        }
        text[at] = DIGITS[rest];
    }
}
