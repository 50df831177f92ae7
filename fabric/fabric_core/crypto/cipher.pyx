"""Binds the record layer, `client/libnf/base/cipher.h`. `cipher.pyi` describes the interface."""

cimport cython
from libc.stdint cimport uint8_t
from posix.uio cimport iovec


cdef extern from "base/cipher.h":
    enum: CIPHER_KEY, CIPHER_TAG, RECORD_PREFIX
    const char* cipher_load()
    void* cipher_new(const uint8_t* key, int64_t lifetime)
    void cipher_free(void* cipher)
    int64_t cipher_counter(const void* cipher)
    int64_t cipher_seal(void* cipher, char* out, const iovec* parts, int count, iovec header)
    bint cipher_open(void* cipher, int64_t counter, char* out, const char* data, int64_t length, iovec header)
    int64_t record_seal(void* cipher, char* out, const iovec* parts, int count)
    bint record_open(void* cipher, char* out, const char* data, int64_t length)


def load():
    cdef const char* failure = cipher_load()
    if failure:
        raise OSError(failure.decode())


cdef void* new_cipher(bytes key, int64_t lifetime) except NULL:
    if len(key) != CIPHER_KEY or lifetime < 1:
        raise ValueError(f"a key of {len(key)} bytes, for {lifetime} records")
    load()
    cdef void* cipher = cipher_new(key, lifetime)
    if cipher == NULL:
        raise OSError("libcrypto cannot set up AES-256-GCM")
    return cipher


cdef inline iovec whole(Memory header) noexcept:
    return iovec(NULL, 0) if header is None else iovec(header.base, header.size)


cdef inline int64_t checked(int64_t written) except -1:
    if written < 0:
        raise OSError("libcrypto has failed to seal a record")
    return written


@cython.final
cdef class Session:
    def __cinit__(self, bytes sending not None, bytes receiving not None, keyring):
        self._keyring = keyring
        self._sending = new_cipher(sending, keyring.lifetime)
        self._receiving = new_cipher(receiving, keyring.lifetime)

    def __dealloc__(self):
        cipher_free(self._sending)
        cipher_free(self._receiving)

    cpdef int64_t counter(self) noexcept:
        return cipher_counter(self._sending)

    cpdef int seal(self, Memory out, int64_t at, Memory data, int64_t start, int64_t length, Memory header) except -1:
        cdef iovec part = iovec(data.at(start, length), length)
        checked(cipher_seal(self._sending, out.at(at, length + CIPHER_TAG), &part, 1, whole(header)))
        return 0

    cpdef bint open(
        self, int64_t counter, Memory out, int64_t at, Memory data, int64_t start, int64_t length, Memory header
    ) except -1:
        return length >= CIPHER_TAG and cipher_open(
            self._receiving, counter, out.at(at, length - CIPHER_TAG), data.at(start, length), length, whole(header)
        )

    cpdef int64_t seal_record(self, Memory out, int64_t at, Memory data, int64_t start, int64_t length) except -1:
        cdef iovec part = iovec(data.at(start, length), length)
        return checked(record_seal(self._sending, out.at(at, RECORD_PREFIX + length + CIPHER_TAG), &part, 1))

    cpdef bint open_record(self, Memory out, int64_t at, Memory data, int64_t start, int64_t length) except -1:
        return length >= CIPHER_TAG and record_open(
            self._receiving, out.at(at, length - CIPHER_TAG), data.at(start, length), length
        )

    cpdef int count_failure(self) except -1:
        self._keyring.failures += 1
        return 0
