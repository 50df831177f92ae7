/* What a direct link has been measured to do, by which a pair shares its bytes among unequal rails. */
#pragma once

#include "list.h"

enum {
    LOADED = 16 << 10, /* bytes that a reader acknowledges at once, so that the ack times them */
    FIRST_RATE = 100,
    SAMPLE_TIME = 16000, /* of work, after which older work counts for half */
    RATE_LIFE = 500000,  /* a link that was too slow to use for so long is tried again */
    QUEUE_TIME = 4000,   /* of work that may wait on a link */
    LEAST_WINDOW = 4 * LOADED,
};

struct gauge {
    int64_t written, acked; /* bytes, ever */
    int64_t round_trip;
    double rate;                   /* bytes in a microsecond */
    int64_t mark;                  /* when it was last loaded, or answered */
    int64_t busy_time, busy_bytes; /* recent work */
};

static inline int64_t gauge_in_flight(const struct gauge *gauge) { return gauge->written - gauge->acked; }

static inline void gauge_load(struct gauge *gauge, int64_t now) {
    if (gauge_in_flight(gauge) < LOADED) gauge->mark = now;
}

static inline void gauge_ack(struct gauge *gauge, int64_t acked, int64_t now) {
    if (gauge_in_flight(gauge) >= LOADED) {
        gauge->busy_time += now - gauge->mark;
        gauge->busy_bytes += acked - gauge->acked;
        gauge->mark = now;
        if (gauge->busy_bytes >= LOADED)
            gauge->rate = (double)gauge->busy_bytes / (double)(gauge->busy_time + 1);
        if (gauge->busy_time >= SAMPLE_TIME && gauge->busy_bytes >= 2 * (int64_t)LOADED) {
            gauge->busy_time /= 2;
            gauge->busy_bytes /= 2;
        }
    }
    gauge->acked = acked;
}

static inline bool gauge_has_room(const struct gauge *gauge) {
    int64_t window = (int64_t)(gauge->rate * (double)(2 * gauge->round_trip + QUEUE_TIME));
    return gauge_in_flight(gauge) < window || gauge_in_flight(gauge) < LEAST_WINDOW;
}

/* In how many microseconds `size` more bytes would reach the peer. */
static inline double gauge_arrival(const struct gauge *gauge, int64_t size, int64_t now) {
    if (gauge_in_flight(gauge) < LOADED && now - gauge->mark > RATE_LIFE) return 0;
    return (double)gauge->round_trip / 2 + (double)(gauge_in_flight(gauge) + size) / gauge->rate;
}
