/* Takes the links that the daemon lends to a pair, and gives them back. */
#include "direct_link/internal.h"

void pair_close_links(struct session *s, struct pair *pair) {
    for (int i = 0; i < pair->count; i++) link_close(s, &pair->links[i]);
    free(pair->links);
    if (!(s->link_count -= pair->count)) s->owes_acks = s->wants_acks = false;
    pair->links = pair->forged = NULL;
    pair->count = pair->answer_count = 0;
    pair->state = PAIR_UNLINKED;
    list_remove(&pair->linked);
    list_remove(&pair->to_transmit);
    list_remove(&pair->corked);
}

static bool open_links(struct session *s, struct pair *pair, int64_t offset, struct loan *loan) {
    if (!pair->header && (pair->header = log_map(loan, offset, LOG_SLOT)))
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

bool pair_connect(struct session *s, struct life *life, const struct record *record) {
    struct pair *pair = life->pair ? life->pair : calloc(1, sizeof *pair);
    if (!pair) return false;
    if (!life->pair) {
        life->pair = pair;
        pair->life = life;
        struct link *lists[] = {&pair->linked, &pair->to_transmit, &pair->corked, &pair->accepted, NULL};
        for (struct link **list = lists; *list; list++) list_init(*list);
    }
    if (pair->count) {
        s->broken = "its daemon lent it links to a peer to which it had some";
        return true;
    }
    struct loan loan;
    bool linked = sockets_borrow(&s->sockets, &loan) && s->state == SESSION_OPEN && !life->end_reason &&
                  open_links(s, pair, record->shared_offset, &loan);
    loan_end(&loan);
    if (!linked) {
        pair_close_links(s, pair);
        outbox_put_simple(s, R_UNLINK, life, 0, F_REFUSED);
        return true;
    }
    pair->state = PAIR_GREETING;
    pair->bypassed = true;
    pair_restart(pair);
    list_insert(&s->pairs, &pair->linked);
    s->socket_polls++; /* so that the background thread learns of the descriptors */
    link_acknowledge(s, pair->links);
    return true;
}

void pair_unlink(struct session *s, struct pair *pair) {
    if (!pair->count) return;
    pair_replay(s, pair);
    pair_offer_again(s, pair);
    outbox_put_simple(s, R_UNLINK, pair->life, pair->forged ? pair->forged - pair->links : 0,
                      pair->forged ? F_FAILED : 0);
    pair_close_links(s, pair);
    pair->life->sends = 0;
    pair->life->ask_at = s->direct_after;
}

void pairs_unlink(struct session *s) {
    while (!list_empty(&s->pairs)) pair_unlink(s, container_of(s->pairs.next, struct pair, linked));
}

void pair_take_replayed(struct session *s, struct pair *pair, const struct record *record,
                        const char *payload) {
    if (record->length == sizeof(int64_t[1 + PAIR_OFFERS])) pair_take_receipts(s, pair, payload);
    pair_unlink(s, pair);
}

void pair_end(struct session *s, struct pair *pair) {
    struct life *life = pair->life;
    for (int slot = 0; slot < PAIR_OFFERS; slot++)
        if (pair->sends[slot]) request_finish(s, pair->sends[slot], NF_LOST, life->end_reason);
    life->discarded |= pair->freed != pair->spent;
    pair->ended = true;
    pair_free_if_done(s, pair);
}

/* `fabricctl status` counts unreceived messages from the log's header, so the log stays until there are
 * none. */
void pair_free_if_done(struct session *s, struct pair *pair) {
    if (!pair->ended || pair->settled != pair->arrived) return;
    struct life *life = pair->life;
    if (pair->header) log_unmap(&s->sockets, pair->header, LOG_SLOT);
    pair->header = NULL;
    pair_free(s, pair);
    life->pair = NULL;
    outbox_put_simple(s, R_UNLINK, life, 0, F_ONCE);
}

/* The log is only unmapped, and keeps its contents, since the daemon may have yet to replay it. */
void pair_free(struct session *s, struct pair *pair) {
    if (!pair) return;
    pair_close_links(s, pair);
    if (pair->header) log_unmap(NULL, pair->header, LOG_SLOT);
    free(pair);
}
