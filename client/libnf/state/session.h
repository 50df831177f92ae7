/* The core: one endpoint's state and rules. It takes no lock and is told the time. Its only system calls are
 * those of sockets.h. */
#pragma once

#include "state/direct_ring.h"
#include "state/pair.h"

enum { LONGEST_HOLD = 100000 }; /* so that a stopped process delays others only once */

enum { RINGFUL = 16 }; /* steps that are sure to empty a full ring */

enum { FLOOD_POLLS = 8 }; /* between looks at the other links, while some have bytes in hand */

struct contact {
    nf_contact public;
    struct life *life, *last; /* the present one, and the latest that has ended */
    struct link unbound, watchers;
    struct link discard; /* in the session's list while a loss has not been reported */
    int64_t asked;       /* while a BIND is unanswered: the order of the last request before it */
    int64_t posted, lives;
    struct link departed; /* in the session's list while it has no life */
};

struct life {
    struct keyed handle;
    struct contact *contact;
    int64_t uses;           /* by messages and pending requests */
    struct link superseded; /* in the session's list once a later life has ended too */
    int64_t handed;         /* sends that returned on our own word */
    int64_t sends, ask_at; /* through the daemon, weighted by size; and at how many to ask for a direct way */
    const char *ending;
    struct route *in, *out; /* direct rings */
    struct pair *pair;      /* direct links */
    bool discarded;         /* it left messages of ours that went by either */
    bool garbled;           /* its own were corrupt, so nothing that it sends later may be seen */
};

/* How a message has come, and so where its receipt goes. */
enum way { NO_WAY, BY_DAEMON, BY_RING, BY_LINK };

enum message_state {
    MESSAGE_ANNOUNCED, /* the payload waits at its sender */
    MESSAGE_MOVING,    /* it comes through the arena */
    MESSAGE_IN_PLACE,  /* the daemon writes it to the receive's buffer */
    MESSAGE_EXPOSED,   /* it can be read from its sender's memory */
    MESSAGE_WHOLE,
    MESSAGE_WITHDRAWN, /* after it was claimed */
};

/* A message that no receive has finished with. */
struct message {
    struct entry envelope;
    enum message_state state;
    unsigned flags;   /* of its OFFER */
    enum way receipt; /* that is owed for one that came with its payload */
    int slot;         /* these three are of an exposed one */
    int64_t address, number;
    bool slotted;         /* it has that slot of its life's ring, also while it waits to be offered again */
    bool linked;          /* it is the offer `number` of its life's pair */
    int64_t landed, base; /* the bytes that links have brought; where the daemon's part of it begins */
    int64_t held_until;   /* its own, so that receives which time out sooner do not start it anew */
    struct life *life;
    struct keyed ticket; /* the daemon's name for it, until it is whole */
    int64_t arrival;     /* the id of an NF_ARRIVAL that waits for that; or 0 */
    struct link claimed;
    int64_t size,
        fetched; /* the bytes so far lie below `fetched`: in `data`, or else in the receive's buffer */
    char *data;
    nf_request *receive;
};

struct region {
    int64_t number;
    uintptr_t start, end;
};

struct session;

/* All that the core needs of the system. */
struct driver {
    int64_t (*now)(struct session *);
    int64_t (*read)(int64_t pid, const struct iovec here[2], const struct iovec there[2]); /* bytes, or -1 */
};

struct session {
    struct arena_header *header;
    int64_t arena_size, eager_limit, connect_timeout;
    const struct driver *driver;
    int64_t due; /* when session_step must be called, records or none */
    enum { SESSION_OPEN, SESSION_CLOSING, SESSION_CLOSED, SESSION_FAILED } state;
    const char *failure;

    /* outbox.c */
    struct ring submissions;
    char *overflow; /* encoded records that found the ring full */
    int64_t overflow_start, overflow_end, overflow_size, quiet;
    bool urgent;        /* the daemon must look at the ring */
    const char *broken; /* why the session must fail, at the end of this call */
    /* request.c */
    struct link pending, gated, closers;
    int64_t pending_count, closer_count, unsent, serial, last_id, completions;
    struct table ids;
    nf_request *done, **done_end;
    /* directory.c */
    struct table texts, lives;
    struct link discards, departed, superseded;
    int64_t departed_count;
    struct life *recent;
    int64_t asking;
    struct region *regions;
    int region_count;
    /* send.c */
    struct link backlog, over_budget, settling;
    int64_t buffered_count, buffered_bytes;
    /* receive.c */
    struct queue posted, unexpected, tentative;
    struct link held, claimed;
    struct table tickets, retired;
    struct message *spare;
    int64_t queued_unchecked; /* bytes of unexpected messages since the headroom was last checked */
    nf_request *orphan;       /* the earliest receive that has lost its message in this run of WITHDRAWs */
    int64_t arrivals, latest_taker; /* the order of the latest receive that has taken a message */
    /* collective.c */
    struct link ready_runs;
    struct run *spare_run;
    /* direct.c */
    char *pool;
    int64_t pool_size, direct_after, pid, exposed, stirred;
    int64_t *secret; /* by which a reader tells this process from another with its pid; or NULL */
    struct link routes;
    bool dozing; /* nothing has stirred since we asked to be woken */
    /* pair.c */
    struct sockets sockets;
    struct link pairs, talking, corked; /* that have links; something to write; sends that wait for company */
    struct link heard;                  /* links */
    int64_t link_count, polls, listens /* counts the looks at the sockets */;
    struct direct_link *speaker; /* the link that spoke last, */
    int64_t streak;              /* how often in a row, */
    bool favoured;               /* and whether it has left the epoll set for that */
    bool owes_acks, wants_acks;
    char *scratch;
    /* session.c */
    struct ring inbound;
    nf_request *starting;
    int64_t stray_flush;       /* one that was given up, and that the daemon has yet to answer */
    bool behind, direct_first; /* the daemon's ring and the direct ones take turns */
};

static inline struct contact *peer_of(const nf_request *request) {
    return (struct contact *)request->envelope.source;
}
static inline nf_request *first_waiting(struct link *list) {
    return list_empty(list) ? NULL : container_of(list->next, nf_request, waiting);
}
/* The daemon reads these only to decide whom to wake, and for `status`. */
static inline void hint(_Atomic int64_t *word, int64_t value) {
    atomic_store_explicit(word, value, memory_order_relaxed);
}

static inline void count_sent(struct session *s, int64_t size) {
    s->header->sent_bytes += size;
    s->header->sent_messages++;
}
static inline void count_received(struct session *s, int64_t size) { s->header->received_bytes += size; }

/* While this is not 0, the daemon has the background thread read what the program leaves lying. */
static inline void hint_pending(struct session *s) {
    hint(&s->header->pending, s->pending_count + (s->overflow_end != 0));
}

/* session.c: what a driver calls. After each call it rings the daemon if `urgent`, and fails us if `broken`.
 */
bool session_init(struct session *s, const struct nf_config *config, const struct driver *driver,
                  int64_t pid);
void session_free(struct session *s);
void session_start(struct session *s, nf_request *request);
void session_cancel(struct session *s, nf_request *request, bool abandon);
void session_withdraw(struct session *s, nf_request *request, bool abandon); /* and nothing else moves yet */
void session_resume(struct session *s);
void session_route(struct session *s, nf_request *request); /* one that is new, or is as if it were */
void session_fail(struct session *s, const char *reason);

/* reading.c and news.c */
int session_take(struct session *s, struct nf_envelope *wanted, struct nf_room *room);
bool session_ready(
    struct session *s); /* whether any ring has news, or any link had at the last session_poll */
int session_step(struct session *s, bool lazy);
void session_catch_up(struct session *s);
bool news_take(struct session *s, const struct record *record, const char *payload, struct life *life);

/* outbox.c */
ALWAYS_INLINE bool outbox_try(struct session *s, const struct record *record, const void *payload) {
    if (s->overflow_end || !ring_write(&s->submissions, record, payload)) return false;
    return s->urgent = true;
}
void outbox_put(struct session *s, const struct record *record, const void *payload);
void outbox_tell(struct session *s, enum record_kind kind, const struct life *life, int64_t message,
                 int flags);
bool outbox_reserve(struct session *s, int64_t size);
void outbox_retry(struct session *s);
void outbox_receipt(struct session *s, const struct life *life, int64_t size);

/* request.c */
void request_enter(struct session *s, nf_request *request);
void request_move(struct session *s, nf_request *request, enum nf_state state, struct link *list);
int64_t request_id(struct session *s, nf_request *request);
nf_request *request_find(struct session *s, int64_t id);
void request_finish(struct session *s, nf_request *request, enum nf_status status, const char *reason);
/* False if there is no life. */
static inline bool request_bind(nf_request *request, struct life *life) {
    if (life) life->uses++;
    request->life = life;
    return life;
}
void request_link(struct session *s, nf_request *send, bool linked);
enum {
    DETACHED = 1 << 16, /* the library owns it */
    CLAIMED = 1 << 17,  /* it wants no other message */
    IN_PLACE = 1 << 18, /* the daemon reads its buffer */
    LINKED = 1 << 19,   /* its payload is to go by direct links */
};

/* directory.c */
struct contact *directory_contact(struct session *s, const char *address, size_t length);
const char *directory_intern(struct session *s, const char *text, size_t length);
static inline struct life *directory_life(struct session *s, int64_t handle) {
    if (s->recent && s->recent->handle.key == handle) return s->recent;
    struct keyed *found = table_find(&s->lives, handle);
    return s->recent = found ? container_of(found, struct life, handle) : NULL;
}
struct life *directory_bind(struct session *s, struct contact *contact, int64_t handle);
/* A life that is no longer remembered has ended, and the contact's latest stands in for it. */
static inline struct life *directory_life_of(struct session *s, struct contact *contact, int64_t handle) {
    struct life *life = directory_life(s, handle);
    return life ? life : contact->last;
}
void directory_end(struct session *s, struct life *life);
bool directory_forget(struct session *s, bool (*let_go)(nf_contact *, void *), void *argument);
bool directory_await(struct session *s, nf_request *request);
void directory_absent(struct session *s, struct contact *contact, const char *reason);
bool directory_region(struct session *s, int64_t number, void *base, int64_t size);
int64_t directory_place(const struct session *s, const void *buffer, int64_t size);
void directory_free(struct session *s);

/* send.c */
bool send_inject(struct session *s, struct contact *to, int64_t context, int64_t tag, const void *data,
                 int64_t size);
bool send_direct(struct session *s, struct contact *to, int64_t context, int64_t tag, const void *data,
                 int64_t size);
void report_discard(struct session *s, nf_request *request, struct contact *contact);
void send_start(struct session *s, nf_request *send);
void send_offer_again(struct session *s, nf_request *send, int64_t offer);
void send_resume(struct session *s);
void send_fill(struct session *s, const struct record *record);
void send_sent(struct session *s, const struct record *record);
struct iovec send_span(const nf_request *send, int64_t offset, int64_t size); /* or its contiguous start */
void send_cancel(struct session *s, nf_request *send, bool abandon);

/* receive.c. Those that return false lack memory, and have changed nothing. */
void receive_start(struct session *s, nf_request *receive);
bool receive_arrive(struct session *s, const struct record *record, const char *payload, struct life *life,
                    enum way way, nf_request *first);
void receive_offered_again(struct session *s, struct life *life, const struct record *record);
bool receive_fetch(struct session *s, const struct record *record, const char *payload);
struct message *receive_find(struct session *s, int64_t ticket);
char *receive_destination(struct session *s, struct message *message, int64_t end);
bool receive_complete(struct session *s, struct message *message);
bool receive_pushed(struct session *s, struct life *life, const struct record *record, const char *payload);
void receive_withdraw(struct session *s, struct message *message, unsigned flags);
void receive_match_again(struct session *s);
void receive_release(struct session *s);
void receive_abandon(struct session *s, nf_request *receive);
bool receive_put_back(struct session *s, nf_request *receive);
void receive_drop(struct session *s, struct message *queued);
void receive_retire(struct session *s, nf_request *request);
void receive_await_arrival(struct session *s, nf_request *request);
void receive_free(struct session *s);

/* collective.c */
void collective_start(struct session *s, nf_request *request);
void collective_note(struct session *s, nf_request *transfer); /* it has finished */
void collective_resume(struct session *s);
void collective_cancel(struct session *s, nf_request *request);
const nf_request *collective_transfer(const nf_request *request, int64_t *next); /* that has not finished */

/* direct.c, direct_send.c and direct_receive.c */
void direct_tell(struct session *s, const struct route *route, enum record_kind kind, int flags);
void direct_watch(struct session *s, struct route *route, bool on);
bool direct_connect(struct session *s, struct life *life, const struct record *record);
bool direct_doze(struct session *s);
void direct_free(struct session *s);

bool direct_send(struct session *s, struct route *route, int64_t context, int64_t tag, const void *data,
                 int64_t size);
bool direct_mark(struct session *s, struct route *route);
bool direct_offer(struct session *s, struct route *route, nf_request *send);
void direct_answered(struct session *s, struct route *route);
void direct_offer_all_again(struct session *s);
void direct_cancel(struct session *s, nf_request *send, bool abandon);
void direct_disconnect(struct session *s, struct life *life, enum nf_status status, const char *reason);

void direct_marked(struct session *s, struct route *route, int64_t epoch);
const char *direct_peek(struct session *s, struct route *route, struct record *record);
void direct_advance(struct session *s, struct route *route, const struct record *record);
void direct_receipt(struct session *s, struct route *route, int64_t size);
void direct_orphaned(struct session *s, struct route *route);
void direct_offered(struct session *s, struct message *message, const struct record *record);
struct message *direct_find(const struct route *route, int64_t offer);
void direct_forget(struct message *message);
bool direct_stands(const struct message *message, bool take);
bool direct_fetch(struct session *s, struct message *message, char *to);

/* pair.c */
bool pair_connect(struct session *s, struct life *life, const struct record *record);
void pair_unlink(struct session *s, struct pair *pair);
void pair_returned(struct session *s, struct pair *pair, const struct record *record, const char *payload);
void pair_end(struct session *s, struct pair *pair);
void pair_free_if_done(struct session *s, struct pair *pair);
void pair_free(struct session *s, struct pair *pair);
void pairs_listen(struct session *s, bool events); /* only while there are pairs */
void pairs_favour(struct session *s);              /* only while no thread sleeps on the links */
void pairs_end_streak(struct session *s);
void pairs_uncork(struct session *s);
void pairs_acknowledge(struct session *s);
void pairs_transmit(struct session *s); /* only while some are talking */
void pairs_replay(struct session *s);
void pairs_unlink(struct session *s);

/* pair_send.c. A send that is DELAYED may try again after any ack, and one that is REFUSED uses the daemon.
 */
enum admission { REFUSED, DELAYED, ADMITTED };
enum admission pair_send(struct session *s, struct pair *pair, int64_t context, int64_t tag, const void *data,
                         int64_t size);
enum admission pair_offer(struct session *s, struct pair *pair, nf_request *send);
void pair_restart(struct pair *pair);
void pair_replay(struct session *s, struct pair *pair);
void pair_answered(struct session *s, struct pair *pair, const struct record *answer);
void pair_acked(struct session *s, struct direct_link *link, const struct acks *acks);
void pair_settle(struct session *s, struct pair *pair, const char *words);
void pair_retract(struct session *s, nf_request *send);
void pair_offer_again(struct session *s, struct pair *pair);
void pair_release(nf_request *send);

/* pair_transmit.c */
void pair_transmit(struct session *s, struct pair *pair);
void transmit_log(struct session *s, struct pair *pair);

/* pair_receive.c */
const char *link_peek(struct session *s, struct direct_link *link, struct record *record, int64_t *work,
                      int64_t most);
void link_advance(struct session *s, struct direct_link *link, const struct record *record);
char *chunk_destination(struct session *s, struct direct_link *link);
void chunk_landed(struct session *s, struct direct_link *link, int64_t size);
bool pair_replayed(struct pair *pair, struct record *record);
void pair_arrived(struct session *s, struct pair *pair, const struct record *record);
void pair_marked(struct session *s, struct pair *pair, int64_t number);
void pair_receipt(struct session *s, struct pair *pair, int64_t size);
void pair_offered(struct message *message, const struct record *record);
struct message *pair_find(const struct pair *pair, int64_t offer);
void pair_answer(struct session *s, struct message *message, bool accepts);
void pair_retracted(struct session *s, struct pair *pair, int64_t offer);
void pair_drop_offers(struct session *s, struct pair *pair, int flags);
void pair_forget(struct session *s, struct message *message);

/* packets.c */
bool link_open(struct session *s, struct direct_link *link, int socket, const struct terms *terms);
void link_close(struct session *s, struct direct_link *link);
void link_write(struct session *s, struct direct_link *link, struct iovec records, struct iovec chunk);
void link_flush(struct session *s, struct direct_link *link);
int64_t link_fill(struct session *s, struct direct_link *link);
bool link_unpack(struct session *s, struct direct_link *link);

static inline bool link_is_free(const struct direct_link *link) {
    return !link->unsent && link->pair->state != PAIR_BROKEN;
}

static inline void link_hear(struct session *s, struct direct_link *link) {
    if (list_empty(&link->heard)) list_insert(&s->heard, &link->heard);
}

/* It has something to write, or links to let go of. */
static inline void pair_talk(struct session *s, struct pair *pair) {
    if (list_empty(&pair->talking)) list_insert(&s->talking, &pair->talking);
}

/* Have it send an ack without waiting for a ride. */
static inline void link_acknowledge(struct session *s, struct direct_link *link) {
    link->owes = true;
    pair_talk(s, link->pair);
}

static inline void pair_break(struct session *s, struct pair *pair) {
    pair->state = PAIR_BROKEN;
    pair_talk(s, pair);
}

/* Something is under way, so the daemon must watch for a stall. */
static inline void pair_stir(struct session *s, struct pair *pair) {
    s->stirred++;
    if (ring_take_sleeper(&pair->log)) outbox_tell(s, R_STIR, pair->life, 0, 0);
}

/* The next record to this peer goes through the daemon, and must not overtake those in the log. */
static inline void pair_pass(struct session *s, struct pair *pair) {
    pair_replay(s, pair);
    pair->passed = true;
    pair->patience = 0;
}

/* Whether the links have work for session_step. */
static inline bool pairs_ready(const struct session *s) {
    return !list_empty(&s->heard) || !list_empty(&s->talking);
}

/* A program's poll or wait begins with this, unlike the start of a request, which makes no system call. */
static inline void session_poll(struct session *s) {
    if (!s->link_count) return;
    pairs_uncork(s);
    if (list_empty(&s->heard) || s->polls % FLOOD_POLLS == 0) pairs_listen(s, false);
}

static inline void receipt(struct session *s, struct life *life, enum way way, int64_t size) {
    if (way == BY_DAEMON)
        outbox_receipt(s, life, size);
    else if (way == BY_RING)
        direct_receipt(s, life->in, size);
    else
        pair_receipt(s, life->pair, size);
}
