/* The system calls behind direct links. None of them blocks, and none can cancel a thread. */
#pragma once

#include "base/cipher.h"

#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_EVENTS = 64 };

/* One endpoint's descriptors. All but `lender` are -1 until they are needed. */
struct sockets {
    int lender; /* the socket through which the daemon passes loans */
    int poller; /* an edge-triggered epoll set of the links */
    int timer;
    int doorbell; /* an epoll set of the doorbell and the poller, for an event loop */
    int forks;    /* the count of forks at the start; a child has another, and may use no link */
};

/* What the daemon sends with each socket. fabric_core/node/direct_links.py writes it. */
struct terms {
    int64_t round_trip; /* microseconds */
    int64_t encrypted;
    uint8_t sending[CIPHER_KEY], receiving[CIPHER_KEY];
};

struct loan {
    int count, logs /* a memfd */, sockets[MAX_PAIR_LINKS];
    struct terms terms[MAX_PAIR_LINKS];
};

struct socket_event {
    void *owner;
    bool readable, writable;
};

static inline void close_if_open(int *fd) {
    if (*fd >= 0) syscall(SYS_close, *fd);
    *fd = -1;
}

void sockets_init(struct sockets *sockets, int lender);
void sockets_free(struct sockets *sockets);
/* A descriptor that is readable when the doorbell or any link is; or -1, with errno set. */
int sockets_doorbell(struct sockets *sockets, int doorbell);

/* Take the daemon's next loan. False if this process has too few descriptors, and then it holds none. */
bool sockets_borrow(struct sockets *sockets, struct loan *loan);
/* Map part of the loan's logs, or return NULL. Unless `sockets` is NULL, log_unmap also frees the pages. */
void *log_map(const struct loan *loan, int64_t offset, int64_t size);
void log_unmap(const struct sockets *sockets, void *log, int64_t size);
/* Wipe the keys, and close the descriptors that are not -1. */
void loan_end(struct loan *loan);

bool socket_watch(struct sockets *sockets, int socket, void *owner);
void socket_unwatch(struct sockets *sockets, int socket);
void socket_close(struct sockets *sockets, int socket);
/* These two return the bytes moved, 0 if the socket is full or empty, or -1 if it has ended. */
int64_t socket_write(const struct sockets *sockets, int socket, struct iovec *parts, int count);
int64_t socket_read(const struct sockets *sockets, int socket, struct iovec *parts, int count);
/* The shortest round trip that the kernel has seen, in microseconds; or UINT32_MAX if it has seen none. */
int64_t socket_round_trip(int socket);
/* Fills in up to MAX_EVENTS, and returns how many. */
int sockets_poll(const struct sockets *sockets, struct socket_event *events);
/* Make `timer` readable after so many microseconds. */
void sockets_set_timer(const struct sockets *sockets, int64_t time);
