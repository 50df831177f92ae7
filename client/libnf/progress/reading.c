/* Reads the daemon's ring, the direct rings and the direct links in turn, and in each sender's order. */
#include "state/session.h"

enum { STEP = 256 << 10, RECORD_COST = 256 }; /* bytes that one step may copy, and what a record counts for */

static inline void release(struct session *s) {
    s->direct_first = true;
    if (!ring_release(&s->inbound)) return;
    s->behind = true;
    outbox_tell(s, R_ROOM, NULL, 0, 0);
}

static struct route *ready_route(struct session *s) {
    for (struct link *link = s->routes.next; link != &s->routes; link = link->next)
        if (route_ready(container_of(link, struct route, watched)))
            return container_of(link, struct route, watched);
    return NULL;
}

bool session_ready(struct session *s) { return ready_route(s) || pairs_ready(s) || ring_ready(&s->inbound); }

/* Whether the queue has an entry that matches. `tag` is -1 for any. */
static __attribute__((noinline)) bool holds(struct queue *queue, nf_contact *source, int64_t context,
                                            int64_t tag) {
    struct entry entry; /* a search reads only these */
    entry.source = source;
    entry.context = context;
    entry.tag = tag;
    entry.ignore = tag < 0 ? -1 : 0;
    entry.context_ignore = 0;
    return queue_match(queue, &entry);
}

/* Copy the record's message out, if it is the one that is wanted and no posted receive's. */
ALWAYS_INLINE bool take_message(struct session *s, struct nf_envelope *wanted, struct nf_room *room,
                                const struct record *record, const char *payload, struct life *life) {
    nf_contact *source = &life->contact->public;
    if (record->context != wanted->context || (wanted->tag >= 0 && record->tag != wanted->tag)) return false;
    /* A sender that the caller has never named takes memory to name, and then it would be too late to fail.
     */
    if (wanted->source ? wanted->source != source : !source->user) return false;
    if (s->posted.count && holds(&s->posted, source, record->context, record->tag)) return false;
    if (record->length > room->capacity) {
        char *larger = room->flags & NF_ALLOCATE ? malloc(record->length) : NULL;
        if (!larger) return false;
        room->buffer = larger;
    }
    *wanted = (struct nf_envelope){source, record->context, record->tag, record->length};
    memcpy(room->buffer, payload, record->length);
    count_received(s, record->length);
    s->latest_taker = ++s->serial;
    return true;
}

static __attribute__((noinline)) bool take_direct(struct session *s, struct nf_envelope *wanted,
                                                  struct nf_room *room, struct route *route) {
    struct record record;
    const char *payload = route == route->life->in ? direct_peek(s, route, &record) : NULL;
    if (!payload || record.kind != R_SEND || !take_message(s, wanted, room, &record, payload, route->life))
        return false;
    direct_advance(s, route, &record);
    direct_receipt(s, route, record.length);
    return true;
}

static struct direct_link *first_heard(struct session *s) {
    return list_empty(&s->heard) ? NULL : container_of(s->heard.next, struct direct_link, heard);
}

static void pass_record(struct session *s, struct direct_link *link, const struct record *record) {
    link_advance(s, link, record);
    pair_arrived(s, link->pair, record);
    s->direct_first = false;
    list_remove(&link->heard);
    if (link->at != link->packet_end || link->start != link->end || !link->drained)
        link_hear(s, link); /* at the back of the line */
}

static __attribute__((noinline)) bool take_linked(struct session *s, struct nf_envelope *wanted,
                                                  struct nf_room *room, struct direct_link *link) {
    if (link->pair->landing) return false; /* a chunk could change the queues that the caller has searched */
    struct record record;
    int64_t work = 0, pending = s->pending_count;
    const char *payload = link_peek(s, link, &record, &work, 2 * (int64_t)STEP);
    bool taken =
        payload && record.kind == R_SEND && take_message(s, wanted, room, &record, payload, link->pair->life);
    if (taken) {
        pass_record(s, link, &record);
        pair_receipt(s, link->pair, record.length);
    }
    if (s->pending_count != pending || s->unsent || !list_empty(&s->talking)) session_resume(s);
    return taken;
}

ALWAYS_INLINE bool take_relayed(struct session *s, struct nf_envelope *wanted, struct nf_room *room) {
    struct record record;
    const char *payload = ring_peek(&s->inbound, &record);
    struct life *life = payload && record.kind == R_SEND ? directory_life(s, record.handle) : NULL;
    if (!life || life->in /* which may hold earlier ones */ || life->garbled) return false;
    if (!take_message(s, wanted, room, &record, payload, life)) return false;
    s->inbound.position += footprint(&record);
    release(s);
    outbox_receipt(s, life, record.length);
    return true;
}

/* The common case of a blocking receive. See nf_take. */
int session_take(struct session *s, struct nf_envelope *wanted, struct nf_room *room) {
    if (s->state != SESSION_OPEN || s->tentative.count) return -1;
    if (s->unexpected.count && holds(&s->unexpected, wanted->source, wanted->context, wanted->tag)) return -1;
    if (s->link_count) pairs_uncork(s);
    struct route *via = ready_route(s);
    struct direct_link *link = first_heard(s);
    if (!((via || link) && s->direct_first) && ring_ready(&s->inbound))
        return take_relayed(s, wanted, room) ? 1 : -1;
    if (link) return take_linked(s, wanted, room, link) ? 1 : -1;
    if (via) return take_direct(s, wanted, room, via) ? 1 : -1;
    if (s->link_count && (!list_empty(&s->talking) || room->flags & NF_IMMEDIATE)) return -1;
    return wanted->source && !((struct contact *)wanted->source)->life ? -1 : 0;
}

/* One step. If it is `lazy`, it leaves a message that no receive waits for in its ring, once there is
 * something to show: the caller's next receive may save it a copy. */
struct step {
    bool lazy, starved;
    int64_t pending, work;
};

/* These two return false if the step must end. */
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
    if (s->inbound.position != start) release(s);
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
            pass_record(s, link, &record);
        } else if (!list_empty(&link->heard)) { /* it has had its turn */
            list_remove(&link->heard);
            link_hear(s, link);
        }
        step->work++;
    }
}

/* Take records until about a piece has been copied. Returns 1 if there were any, or -1 if the next one needs
 * memory that is not to be had. */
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

/* Take what is in the ring now, and no more than a ring's worth of what follows. */
void session_catch_up(struct session *s) {
    if (s->link_count) pairs_listen(s, false);
    for (int step = 0; step < RINGFUL && session_step(s, false) > 0; step++) continue;
}
