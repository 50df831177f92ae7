/* Reads the daemon's ring, the direct rings and the direct links in turn, keeping each sender's order. */
#include "progress/internal.h"

enum { RECORD_COST = 256 }; /* the work that a record counts for, in bytes, besides its payload */

bool session_ready(struct session *s) { return ready_route(s) || pairs_ready(s) || ring_ready(&s->inbound); }

struct step {
    bool lazy;       /* see session_step */
    bool starved;    /* the next record needs memory that cannot be had */
    int64_t pending; /* how many requests were pending when the step began */
    int64_t work;    /* in bytes */
};

/* This and the next two return false if the step must end. */
static bool arrive(struct session *s, struct step *step, const struct record *record, const char *payload,
                   struct life *life, enum way way) {
    struct entry envelope; /* a search reads only these */
    envelope.source = &life->contact->public;
    envelope.context = record->context;
    envelope.tag = record->tag;
    struct entry *first = queue_match(&s->posted, &envelope);
    if (!first && step->lazy && s->pending_count < step->pending) return false;
    step->starved = !receive_arrive(s, record, payload, life, way,
                                    first ? container_of(first, nf_request, envelope) : NULL);
    if (!step->starved)
        step->work += RECORD_COST + record->length + (way == BY_RING && first ? record->size : 0);
    return !step->starved;
}

static bool read_direct(struct session *s, struct step *step, struct route *route) {
    struct record record;
    for (const char *payload; (payload = direct_peek(s, route, &record));) {
        if (step->work >= STEP || !arrive(s, step, &record, payload, route->life, BY_RING)) return false;
        direct_advance(s, route, &record);
    }
    return true;
}

static bool read_replayed(struct session *s, struct step *step, struct record record, const char *payload,
                          struct life *life) {
    if (!pair_replayed(life->pair, &record)) {
        step->work += RECORD_COST;
        return true;
    }
    if (!arrive(s, step, &record, payload, life, BY_LINK)) return false;
    pair_arrived(s, life->pair, &record);
    return true;
}

static void read_daemon(struct session *s, struct step *step) {
    int64_t start = s->inbound.position;
    while (step->work < STEP && !s->broken && s->inbound.position != s->inbound.known) {
        struct record record;
        const char *payload = ring_peek(&s->inbound, &record);
        bool arrival =
            payload && (record.kind == R_SEND || (record.kind == R_OFFER && !(record.flags & F_AGAIN)));
        struct life *life = payload && record.handle ? directory_life(s, record.handle) : NULL;
        if (!payload || (arrival && !life) || (record.kind == R_OFFER && !record.message)) {
            s->broken = "its daemon wrote a corrupt record";
            break;
        }
        if (record.kind == R_WITHDRAW) /* a run of these is dealt with at once */
            life = NULL;
        else if (s->orphan)
            receive_match_again(s);
        /* A wake-up has no place in its sender's order. Behind a busy ring, it would starve all others. */
        if (record.kind == R_ROOM) life = NULL;
        /* What a life has in its direct ring, it wrote before this. */
        if (life && life->in && !read_direct(s, step, life->in)) break;
        if (life && record.kind == R_REPLAY) {
            if (!read_replayed(s, step, record, payload, life)) break;
        } else if (!arrival) {
            if ((step->starved = !news_take(s, &record, payload, life))) break;
            bool copies = (record.kind == R_FILL || record.kind == R_DRAIN) && !s->broken;
            step->work += RECORD_COST + record.length + (copies ? record.size : 0);
        } else if (life->garbled) {
            step->work += RECORD_COST;
        } else if (!arrive(s, step, &record, payload, life, BY_DAEMON)) {
            break;
        }
        s->inbound.position += footprint(&record);
    }
    if (s->orphan) receive_match_again(s);
    if (s->inbound.position != start) release_inbound(s);
}

static void read_routes(struct session *s, struct step *step) {
    for (struct route *route; step->work < STEP && (route = ready_route(s));) {
        if (route == route->life->out) {
            direct_answered(s, route);
            step->work += RECORD_COST;
        } else if (!read_direct(s, step, route)) {
            break;
        }
    }
}

static void read_links(struct session *s, struct step *step) {
    struct record record;
    for (struct direct_link *link; step->work < STEP && (link = first_heard(s));) {
        const char *payload = link_peek(s, link, &record, &step->work, STEP);
        if (payload && !arrive(s, step, &record, payload, link->pair->life, BY_LINK)) break;
        if (payload) {
            consume_link_record(s, link, &record);
        } else if (!list_empty(&link->heard)) { /* it has had its turn */
            list_remove(&link->heard);
            link_hear(s, link);
        }
        step->work++;
    }
}

int session_step(struct session *s, bool lazy) {
    if (s->state == SESSION_FAILED) return 0;
    struct step step = {.lazy = lazy, .pending = s->pending_count};
    bool direct_first = s->direct_first;
    if (direct_first) read_routes(s, &step);
    if (direct_first && s->link_count) read_links(s, &step);
    if (ring_ready(&s->inbound)) read_daemon(s, &step);
    if (!direct_first) read_routes(s, &step);
    if (!direct_first && s->link_count) read_links(s, &step);
    step.work += !list_empty(&s->talking);
    if (step.work) s->dozing = false;
    if (step.work || s->due != NF_NEVER) session_resume(s);
    return step.work ? 1 : -step.starved;
}

void session_catch_up(struct session *s) {
    if (s->link_count) pairs_listen(s, false);
    for (int step = 0; step < RINGFUL && session_step(s, false) > 0; step++) continue;
}
