/* A lock that every poll takes and that is seldom contended, so releasing it is a plain store. pthread's
 * mutex would add a tenth to the cost of a message. */
#pragma once

#include <linux/futex.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct lock {
    _Atomic uint32_t held, waiters;
};

/* lock_give has no fence, so it may overlook a waiter that has just come. A waiter therefore sleeps only
 * briefly. */
static __attribute__((noinline, cold, unused)) void lock_contend(struct lock *lock) {
    lock->waiters++;
    while (atomic_exchange(&lock->held, 1))
        syscall(SYS_futex, &lock->held, FUTEX_WAIT_PRIVATE, 1, &(struct timespec){.tv_nsec = 100000});
    lock->waiters--;
}

static inline void lock_take(struct lock *lock) {
    if (atomic_exchange_explicit(&lock->held, 1, memory_order_acquire)) lock_contend(lock);
}

static inline void lock_give(struct lock *lock) {
    /* Pairs with the exchange of the next thread to take the lock. */
    atomic_store_explicit(&lock->held, 0, memory_order_release);
    if (atomic_load_explicit(&lock->waiters, memory_order_relaxed))
        syscall(SYS_futex, &lock->held, FUTEX_WAKE_PRIVATE, 1);
}
