/* A pair's life: taking the links that the daemon lends, polling them, and letting go of them. */
#include "state/session.h"

static void close_links(struct session *s, struct pair *pair) {
    for (int i = 0; i < pair->count; i++) link_close(s, &pair->links[i]);
    free(pair->links);
    if (!(s->link_count -= pair->count)) s->owes_acks = s->wants_acks = false;
    pair->links = pair->forged = NULL;
    pair->count = pair->answer_count = 0;
    pair->state = PAIR_UNLINKED;
    list_remove(&pair->linked);
    list_remove(&pair->talking);
    list_remove(&pair->corked);
}

static bool open_links(struct session *s, struct pair *pair, int64_t place, struct loan *loan) {
    if (!pair->header && (pair->header = log_map(loan, place, LOG_SLOT)))
        pair->log = (struct ring){&pair->header->words, (char *)pair->header + LOG_HEADER, LOG_SIZE, 0, 0};
    if (!pair->header || !(pair->links = calloc((size_t)loan->count, sizeof *pair->links))) return false;
    for (int i = 0; i < loan->count; i++) {
        int socket = loan->sockets[i];
        loan->sockets[i] = -1;
        pair->links[pair->count++].pair = pair;
        s->link_count++;
        if (!link_open(s, &pair->links[i], socket, &loan->terms[i])) return false;
    }
    return true;
}

/* Take the daemon's LINKS. False without memory. */
bool pair_connect(struct session *s, struct life *life, const struct record *record) {
    struct pair *pair = life->pair ? life->pair : calloc(1, sizeof *pair);
    if (!pair) return false;
    if (!life->pair) {
        life->pair = pair;
        pair->life = life;
        struct link *lists[] = {&pair->linked, &pair->talking, &pair->corked, &pair->accepted, NULL};
        for (struct link **list = lists; *list; list++) list_init(*list);
    }
    if (pair->count) {
        s->broken = "its daemon lent it links to a peer to which it had some";
        return true;
    }
    struct loan loan;
    bool linked = sockets_borrow(&s->sockets, &loan) && s->state == SESSION_OPEN && !life->ending &&
                  open_links(s, pair, record->shared_offset, &loan);
    loan_end(&loan);
    if (!linked) {
        close_links(s, pair);
        outbox_tell(s, R_UNLINK, life, 0, F_REFUSED);
        return true;
    }
    pair->state = PAIR_GREETING;
    pair->passed = true;
    pair_restart(pair);
    list_insert(&s->pairs, &pair->linked);
    s->listens++; /* so that the background thread learns of the descriptors */
    link_acknowledge(s, pair->links);
    return true;
}

/* Return the pair to the daemon. That has the log, and gets the rest of each large send. */
void pair_unlink(struct session *s, struct pair *pair) {
    if (!pair->count) return;
    pair_replay(s, pair);
    pair_offer_again(s, pair);
    outbox_tell(s, R_UNLINK, pair->life, pair->forged ? pair->forged - pair->links : 0,
                pair->forged ? F_FAILED : 0);
    close_links(s, pair);
    pair->life->sends = 0;
    pair->life->ask_at = s->direct_after;
}

void pairs_unlink(struct session *s) {
    while (!list_empty(&s->pairs)) pair_unlink(s, container_of(s->pairs.next, struct pair, linked));
}

/* Take a REPLAYED: the peer has let go of its links, and all that they failed to carry has come. */
void pair_returned(struct session *s, struct pair *pair, const struct record *record, const char *payload) {
    if (record->length == sizeof(int64_t[1 + PAIR_OFFERS])) pair_settle(s, pair, payload);
    pair_unlink(s, pair);
    pair_drop_offers(s, pair, record->flags & F_FAILED);
}

/* The peer's life is over. */
void pair_end(struct session *s, struct pair *pair) {
    struct life *life = pair->life;
    close_links(s, pair);
    pair_drop_offers(s, pair, F_FAILED);
    for (int slot = 0; slot < PAIR_OFFERS; slot++)
        if (pair->sends[slot]) request_finish(s, pair->sends[slot], NF_LOST, life->ending);
    life->discarded |= pair->freed != pair->spent;
    pair->ended = true;
    pair_free_if_done(s, pair);
}

/* `status` counts the messages that the peer has left behind, for as long as we keep the log. */
void pair_free_if_done(struct session *s, struct pair *pair) {
    if (!pair->ended || pair->settled != pair->arrived) return;
    struct life *life = pair->life;
    if (pair->header) log_unmap(&s->sockets, pair->header, LOG_SLOT);
    pair->header = NULL;
    pair_free(s, pair);
    life->pair = NULL;
    outbox_tell(s, R_UNLINK, life, 0, F_ONCE);
}

/* The log's pages stay, since the daemon may have yet to replay them. */
void pair_free(struct session *s, struct pair *pair) {
    if (!pair) return;
    close_links(s, pair);
    if (pair->header) log_unmap(NULL, pair->header, LOG_SLOT);
    free(pair);
}

/* All pairs. */

static void take_events(struct session *s) {
    struct socket_event events[MAX_EVENTS];
    for (int count = MAX_EVENTS; count == MAX_EVENTS;) {
        count = sockets_poll(&s->sockets, events);
        for (int i = 0; i < count; i++) {
            struct direct_link *link = events[i].owner;
            if (events[i].writable && link->unsent) pair_talk(s, link->pair);
            if (!events[i].readable) continue;
            link->drained = false;
            link_hear(s, link);
        }
    }
}

/* The kernel tells an epoll set of every packet, which costs its sender as much as a system call. So a link
 * that has a streak of them leaves the set, until another speaks or someone is to sleep on it. */
void pairs_favour(struct session *s) {
    socket_unwatch(&s->sockets, s->speaker->socket);
    s->favoured = true;
}

void pairs_end_streak(struct session *s) {
    if (s->favoured && !socket_watch(&s->sockets, s->speaker->socket, s->speaker))
        pair_break(s, s->speaker->pair);
    s->favoured = false;
    s->streak = 0;
}

/* See what the sockets have. A thread that is about to sleep on them must also use up their `events`. */
void pairs_listen(struct session *s, bool events) {
    struct direct_link *link = s->speaker;
    s->wants_acks = false;
    s->listens++;
    if (events || (link && link->unsent)) pairs_end_streak(s);
    /* Reading without being told to takes one system call, in place of two. */
    bool blindly = link && (s->favoured || (s->link_count == 1 && s->streak));
    bool spoke = blindly && list_empty(&link->heard) && link_fill(s, link);
    if (spoke) link_hear(s, link);
    if (!blindly || (s->link_count > 1 && (!spoke || s->streak % FLOOD_POLLS == 0))) take_events(s);
}

/* The program has turned from sending to waiting. */
void pairs_uncork(struct session *s) {
    s->polls++;
    while (!list_empty(&s->corked)) transmit_log(s, container_of(s->corked.next, struct pair, corked));
}

/* Send the acks that have found no ride. */
void pairs_acknowledge(struct session *s) {
    s->owes_acks = false;
    for (struct link *each = s->pairs.next; each != &s->pairs; each = each->next) {
        struct pair *pair = container_of(each, struct pair, linked);
        for (struct direct_link *link = pair->links; link < pair->links + pair->count; link++)
            if (link->taken != link->told || (link == pair->links && pair->refunded != pair->told_refunded))
                link_acknowledge(s, link);
    }
}

/* Give each pair that has something to write one turn. */
void pairs_transmit(struct session *s) {
    const struct link *last = s->talking.prev;
    for (bool more = true; more;) {
        struct pair *pair = container_of(s->talking.next, struct pair, talking);
        more = &pair->talking != last;
        list_remove(&pair->talking);
        if (pair->state != PAIR_BROKEN) pair_transmit(s, pair);
        if (pair->state == PAIR_BROKEN) pair_unlink(s, pair);
    }
}

/* A flush waits for what the daemon sends, so that must include whatever is not known to have arrived. */
void pairs_replay(struct session *s) {
    for (struct link *each = s->pairs.next; each != &s->pairs; each = each->next)
        pair_replay(s, container_of(each, struct pair, linked));
}
