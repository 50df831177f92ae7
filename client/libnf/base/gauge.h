/* Measures a direct link's rate and window, by which a pair shares its bytes among unequal rails.
 *
 * A traffic shaper lets a short burst through at any speed, and a slow link that then has much in flight
 * holds its message up. So a link's window follows what it has delivered over a longer time, and not its
 * latest rate. */
#pragma once

#include "base/list.h"

enum {
    LOADED = 16 << 10, /* a link with this many bytes in flight is acknowledged at once, and is timed */
    LEAST_WINDOW = 2 * LOADED,
    FIRST_RATE = 100,
    /* Microseconds: */
    PERIOD = 32000,     /* over which deliveries are counted, and after which older work counts for half */
    RATE_LIFE = 500000, /* a link that was too slow to use for so long is tried again */
    QUEUE_TIME = 3000,  /* of work that may wait on a link */
};

struct gauge {
    int64_t written, acked; /* bytes, ever */
    int64_t round_trip;
    double rate;                   /* bytes per microsecond, while the link had work */
    int64_t mark;                  /* the start of the current sample */
    int64_t busy_time, busy_bytes; /* recent work */
    int64_t period_end, period_bytes, most_bytes;
};

static inline int64_t gauge_in_flight(const struct gauge *gauge) { return gauge->written - gauge->acked; }

static inline bool gauge_is_stale(const struct gauge *gauge, int64_t now) {
    return gauge_in_flight(gauge) < LOADED && now - gauge->mark > RATE_LIFE;
}

/* Call this before writing to the link. A link that is tried again starts afresh, since its last sample may
 * have timed a reader that was not running. */
static inline void gauge_load(struct gauge *gauge, int64_t now) {
    if (gauge_is_stale(gauge, now)) gauge->busy_time = gauge->busy_bytes = 0;
    if (gauge_in_flight(gauge) < LOADED) gauge->mark = now;
}

static inline void gauge_sample(struct gauge *gauge, int64_t size, int64_t now) {
    gauge->busy_time += now - gauge->mark;
    gauge->busy_bytes += size;
    gauge->mark = now;
    if (gauge->busy_bytes >= LOADED) gauge->rate = (double)gauge->busy_bytes / (double)(gauge->busy_time + 1);
    if (gauge->busy_time >= PERIOD && gauge->busy_bytes >= LEAST_WINDOW) {
        gauge->busy_time /= 2;
        gauge->busy_bytes /= 2;
    }
    if (now >= gauge->period_end) {
        gauge->period_end = now + PERIOD;
        gauge->period_bytes = 0;
    }
    if ((gauge->period_bytes += size) > gauge->most_bytes) gauge->most_bytes = gauge->period_bytes;
    gauge->most_bytes = min(gauge->most_bytes, (int64_t)(gauge->rate * PERIOD));
}

static inline void gauge_ack(struct gauge *gauge, int64_t acked, int64_t now) {
    if (gauge_in_flight(gauge) >= LOADED) gauge_sample(gauge, acked - gauge->acked, now);
    gauge->acked = acked;
}

/* The most bytes to have in flight. It covers twice the round trip, so that a window that limits the rate
 * goes on growing. */
static inline int64_t gauge_window(const struct gauge *gauge) {
    int64_t window = gauge->most_bytes * (2 * gauge->round_trip + QUEUE_TIME) / PERIOD;
    return window > LEAST_WINDOW ? window : LEAST_WINDOW;
}

/* In how many microseconds `size` more bytes would reach the peer. */
static inline double gauge_arrival(const struct gauge *gauge, int64_t size) {
    return (double)gauge->round_trip / 2 + (double)(gauge_in_flight(gauge) + size) / gauge->rate;
}
