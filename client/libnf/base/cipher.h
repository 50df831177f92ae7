/* The record layer of every encrypted link, the daemon's and a client's: AES-256-GCM from OpenSSL's
 * libcrypto, with the nonces and the rekeying of Noise's transport messages. docs/internals/formats.md has
 * the format. */
#pragma once

#include "base/constants.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

/* One direction of one link. It either seals or opens. */
struct cipher;

/* Returns NULL once libcrypto is loaded, or else why it cannot be. */
const char *cipher_load(void);
/* NULL without memory, or without libcrypto. The key changes after every `lifetime` messages. */
struct cipher *cipher_new(const uint8_t *key, int64_t lifetime);
void cipher_free(struct cipher *cipher);
/* The counter of the next message to seal; or one more than the highest that was authentic. */
int64_t cipher_counter(const struct cipher *cipher);

/* Set the next message's nonce ahead of time. For a short message that is much of the work. */
void cipher_prime(struct cipher *cipher, bool seals);

/* Write the parts as one message, and then its tag, which also covers `header`. Only this function chooses a
 * counter, so no nonce is used twice. Returns the bytes written, or -1 if libcrypto fails. */
int64_t cipher_seal(struct cipher *cipher, char *out, const struct iovec *parts, int count,
                    struct iovec header);
/* Write `length - CIPHER_TAG` bytes, and say whether they are authentic. If not, they are wiped. `out` may be
 * `in`. The counter may lie under the present key, the one before or the one after, as a datagram's does. */
bool cipher_open(struct cipher *cipher, int64_t counter, char *out, const char *in, int64_t length,
                 struct iovec header);

/* In a stream, each message is a record after its length, and its counter is its index in the stream. So a
 * record that is dropped, repeated or moved fails like one that was altered. `record_open` takes what follows
 * the length. */
int64_t record_seal(struct cipher *cipher, char *out, const struct iovec *parts, int count);
bool record_open(struct cipher *cipher, char *out, const char *in, int64_t length);
