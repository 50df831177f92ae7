/* libcrypto is opened when it is first needed. So building takes no headers of OpenSSL's, and a program with
 * no encrypted link never loads it. */
#include "base/cipher.h"

#include <dlfcn.h>
#include <endian.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { GET_TAG = 0x10, SET_TAG = 0x11 }; /* EVP_CTRL_AEAD_GET_TAG and EVP_CTRL_AEAD_SET_TAG */

/* These have had the same signatures since OpenSSL 1.1. */
static struct {
    void *(*new_context)(void);
    void (*free_context)(void *context);
    const void *(*algorithm)(void);
    int (*begin)(void *context, const void *algorithm, void *engine, const void *key, const void *nonce,
                 int seals);
    int (*update)(void *context, void *out, int *written, const void *in, int length);
    int (*finish)(void *context, void *out, int *written);
    int (*control)(void *context, int command, int length, void *data);
} evp;

static const char *load_failure = "OpenSSL's libcrypto is not installed. Install libssl3, or openssl-libs";

static void load(void) {
    static const char *const NAMES[] = {"libcrypto.so.4", "libcrypto.so.3", "libcrypto.so.1.1", NULL};
    void *library = NULL;
    for (const char *const *name = NAMES; *name && !library; name++)
        library = dlopen(*name, RTLD_NOW | RTLD_NODELETE);
    if (library && (evp.new_context = dlsym(library, "EVP_CIPHER_CTX_new")) &&
        (evp.free_context = dlsym(library, "EVP_CIPHER_CTX_free")) &&
        (evp.algorithm = dlsym(library, "EVP_aes_256_gcm")) &&
        (evp.begin = dlsym(library, "EVP_CipherInit_ex")) &&
        (evp.update = dlsym(library, "EVP_CipherUpdate")) &&
        (evp.finish = dlsym(library, "EVP_CipherFinal_ex")) &&
        (evp.control = dlsym(library, "EVP_CIPHER_CTX_ctrl")))
        load_failure = NULL;
}

const char *cipher_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return load_failure;
}

struct cipher {
    /* A context for each key. `previous` and `next` are NULL until they are needed. */
    void *previous, *current, *next;
    int64_t first, lifetime; /* the counters that the current key covers */
    int64_t counter;
    bool primed; /* cipher_prime has set the nonce for `counter` */
};

static void *new_key(const void *key) {
    void *context = evp.new_context();
    if (context && evp.begin(context, evp.algorithm(), NULL, key, NULL, 1)) return context;
    evp.free_context(context);
    return NULL;
}

static bool begin(void *key, uint64_t counter, bool seals, struct iovec header) {
    uint8_t nonce[12] = {0};
    int written;
    counter = htobe64(counter);
    memcpy(nonce + 4, &counter, sizeof counter);
    return evp.begin(key, NULL, NULL, NULL, nonce, seals) &&
           (!header.iov_len || evp.update(key, NULL, &written, header.iov_base, (int)header.iov_len));
}

/* Noise's REKEY. It is one-way, so a key that is stolen opens no earlier record. */
static void *next_key(struct cipher *cipher) {
    uint8_t key[CIPHER_KEY] = {0};
    int written;
    cipher->primed = false;
    if (!cipher->next && begin(cipher->current, UINT64_MAX, true, (struct iovec){0}) &&
        evp.update(cipher->current, key, &written, key, sizeof key))
        cipher->next = new_key(key);
    explicit_bzero(key, sizeof key);
    return cipher->next;
}

static void rekey(struct cipher *cipher) {
    evp.free_context(cipher->previous);
    cipher->previous = cipher->current;
    cipher->current = cipher->next;
    cipher->next = NULL;
    cipher->first += cipher->lifetime;
}

struct cipher *cipher_new(const uint8_t *key, int64_t lifetime) {
    struct cipher *cipher = cipher_load() ? NULL : malloc(sizeof *cipher);
    if (!cipher) return NULL;
    *cipher = (struct cipher){.current = new_key(key), .lifetime = lifetime};
    if (cipher->current) return cipher;
    free(cipher);
    return NULL;
}

void cipher_free(struct cipher *cipher) {
    if (!cipher) return;
    evp.free_context(cipher->previous);
    evp.free_context(cipher->current);
    evp.free_context(cipher->next);
    free(cipher);
}

int64_t cipher_counter(const struct cipher *cipher) { return cipher->counter; }

void cipher_prime(struct cipher *cipher, bool seals) {
    if (!cipher->primed && cipher->counter < cipher->first + cipher->lifetime)
        cipher->primed = begin(cipher->current, (uint64_t)cipher->counter, seals, (struct iovec){0});
}

static bool begin_message(struct cipher *cipher, void *key, int64_t counter, bool seals,
                          struct iovec header) {
    bool begun = cipher->primed && counter == cipher->counter && !header.iov_len;
    cipher->primed = false;
    return begun || begin(key, (uint64_t)counter, seals, header);
}

int64_t cipher_seal(struct cipher *cipher, char *out, const struct iovec *parts, int count,
                    struct iovec header) {
    if (cipher->counter == cipher->first + cipher->lifetime) {
        if (!next_key(cipher)) return -1;
        rekey(cipher);
    }
    void *key = cipher->current;
    bool begun = begin_message(cipher, key, cipher->counter, true, header);
    cipher->counter++;
    if (!begun) return -1;
    int64_t size = 0;
    int written;
    for (const struct iovec *part = parts; part < parts + count; size += (int64_t)part++->iov_len)
        if (part->iov_len && !evp.update(key, out + size, &written, part->iov_base, (int)part->iov_len))
            return -1;
    bool sealed = evp.finish(key, out + size, &written) && evp.control(key, GET_TAG, CIPHER_TAG, out + size);
    return sealed ? size + CIPHER_TAG : -1;
}

static void *key_for(struct cipher *cipher, int64_t counter) {
    int64_t ahead = counter - cipher->first;
    if (ahead < 0) return ahead >= -cipher->lifetime ? cipher->previous : NULL;
    if (ahead < cipher->lifetime) return cipher->current;
    return ahead < 2 * cipher->lifetime ? next_key(cipher) : NULL;
}

bool cipher_open(struct cipher *cipher, int64_t counter, char *out, const char *in, int64_t length,
                 struct iovec header) {
    void *key = counter < 0 || length < CIPHER_TAG || length > INT_MAX ? NULL : key_for(cipher, counter);
    if (!key) return false;
    int size = (int)length - CIPHER_TAG, written;
    char tag[CIPHER_TAG];
    memcpy(tag, in + size, sizeof tag);
    if (!begin_message(cipher, key, counter, false, header) ||
        (size && !evp.update(key, out, &written, in, size)) || !evp.control(key, SET_TAG, CIPHER_TAG, tag) ||
        !evp.finish(key, tag, &written)) {
        if (size) explicit_bzero(out, (size_t)size);
        return false;
    }
    if (key == cipher->next) rekey(cipher);
    if (counter >= cipher->counter) cipher->counter = counter + 1;
    return true;
}

int64_t record_seal(struct cipher *cipher, char *out, const struct iovec *parts, int count) {
    int64_t length = cipher_seal(cipher, out + RECORD_PREFIX, parts, count, (struct iovec){0});
    memcpy(out, &length, RECORD_PREFIX);
    return length < 0 ? -1 : RECORD_PREFIX + length;
}

bool record_open(struct cipher *cipher, char *out, const char *in, int64_t length) {
    return cipher_open(cipher, cipher->counter, out, in, length, (struct iovec){0});
}
