/* Reads the daemon's ring, the direct rings and the direct links in turn, keeping each sender's order. */
#include "progress/internal.h"

enum { RECORD_COST = 256 }; /* the work that a record counts for, in bytes, besides its payload */

bool session_ready(struct session *s) {
    return first_ready_ring(s) || pairs_ready(s) || ring_ready(&s->inbound);
}

struct step {
    bool lazy;       /* see session_step */
    bool starved;    /* the next record needs memory that cannot be had */
    int64_t pending; /* how many requests were pending when the step began */
    int64_t work;    /* in bytes */
};

/* This and the next two return false if the step must end. */
static bool arrive(struct session *s, struct step *step, const struct record *record, const char *payload,
                   struct life *life, enum route route) {
    struct entry envelope; /* not zeroed: a search reads only the next three fields */
    envelope.source = &life->contact->public;
    envelope.context = record->context;
    envelope.tag = record->tag;
    struct entry *first = queue_match(&s->posted, &envelope);
    if (!first && step->lazy && s->pending_count < step->pending) return false;
    step->starved = !receive_arrive(s, record, payload, life, route,
                                    first ? container_of(first, nf_request, envelope) : NULL);
    if (!step->starved)
        step->work += RECORD_COST + record->length + (route == BY_RING && first ? record->size : 0);
    return !step->starved;
}

static bool read_direct_ring(struct session *s, struct step *step, struct direct_ring *direct) {
    struct record record;
    for (const char *payload; (payload = direct_ring_peek(s, direct, &record));) {
        if (step->work >= STEP || !arrive(s, step, &record, payload, direct->life, BY_RING)) return false;
        direct_ring_advance(s, direct, &record);
    }
    return true;
}

static bool read_replayed(struct session *s, struct step *step, struct record record, const char *payload,
                          struct life *life) {
    if (!pair_decode_replay(life->pair, &record)) {
        step->work += RECORD_COST;
        return true;
    }
    if (!arrive(s, step, &record, payload, life, BY_LINK)) return false;
    pair_count_arrival(s, life->pair, &record);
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
        if (record.kind == R_WITHDRAW) /* receives are matched again only after the last of a series */
            life = NULL;
        else if (s->first_unmatched)
            receive_match_again(s);
        /* A ROOM is only a wake-up, and needs no order. If it waited for a busy direct ring to empty, it
         * would hold up all other senders. */
        if (record.kind == R_ROOM) life = NULL;
        /* The records that are due in the sender's direct ring were written before this one. */
        if (life && life->in && !read_direct_ring(s, step, life->in)) break;
        if (life && record.kind == R_REPLAY) {
            if (!read_replayed(s, step, record, payload, life)) break;
        } else if (!arrival) {
            if ((step->starved = !take_daemon_record(s, &record, payload, life))) break;
            bool copies = (record.kind == R_FILL || record.kind == R_DRAIN) && !s->broken;
            step->work += RECORD_COST + record.length + (copies ? record.size : 0);
        } else if (life->corrupt) {
            step->work += RECORD_COST;
        } else if (!arrive(s, step, &record, payload, life, BY_DAEMON)) {
            break;
        }
        s->inbound.position += footprint(&record);
    }
    if (s->first_unmatched) receive_match_again(s);
    if (s->inbound.position != start) release_inbound(s);
}

static void read_direct_rings(struct session *s, struct step *step) {
    for (struct direct_ring *direct; step->work < STEP && (direct = first_ready_ring(s));) {
        if (direct == direct->life->out) {
            direct_ring_take_answers(s, direct);
            step->work += RECORD_COST;
        } else if (!read_direct_ring(s, step, direct)) {
            break;
        }
    }
}

static void read_links(struct session *s, struct step *step) {
    struct record record;
    for (struct direct_link *link; step->work < STEP && (link = first_readable(s));) {
        const char *payload = link_peek(s, link, &record, &step->work, STEP);
        if (payload && !arrive(s, step, &record, payload, link->pair->life, BY_LINK)) break;
        if (payload) {
            consume_link_record(s, link, &record);
        } else if (!list_empty(&link->readable)) { /* it has used up the step: move it to the back */
            list_remove(&link->readable);
            link_queue_read(s, link);
        }
        step->work++;
    }
}

int session_step(struct session *s, bool lazy) {
    if (s->state == SESSION_FAILED) return 0;
    struct step step = {.lazy = lazy, .pending = s->pending_count};
    bool direct_first = s->direct_first;
    if (direct_first) read_direct_rings(s, &step);
    if (direct_first && s->link_count) read_links(s, &step);
    if (ring_ready(&s->inbound)) read_daemon(s, &step);
    if (!direct_first) read_direct_rings(s, &step);
    if (!direct_first && s->link_count) read_links(s, &step);
    step.work += !list_empty(&s->to_transmit);
    if (step.work) s->rings_armed = false;
    if (step.work || s->due != NF_NEVER) session_resume(s);
    return step.work ? 1 : -step.starved;
}

bool session_short_step(struct session *s) {
    struct direct_ring *direct = s->state == SESSION_OPEN ? first_ready_ring(s) : NULL;
    if (!direct || direct != direct->life->in || ring_ready(&s->inbound)) return false;
    struct record record;
    const char *payload = direct_ring_peek(s, direct, &record);
    if (!payload || !arrive(s, &(struct step){0}, &record, payload, direct->life, BY_RING)) return false;
    direct_ring_advance(s, direct, &record);
    s->rings_armed = false;
    session_resume(s);
    return true;
}

void session_catch_up(struct session *s) {
    if (s->link_count) links_poll(s, false);
    for (int step = 0; step < RINGFUL && session_step(s, false) > 0; step++) continue;
}
