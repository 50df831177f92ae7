/* Begins and ends the session. */
#include "progress/internal.h"

bool session_init(struct session *s, const struct nf_config *config, const struct driver *driver,
                  int64_t pid) {
    struct arena_header *header = config->arena;
    *s = (struct session){.header = header,
                          .arena_size = config->arena_size,
                          .eager_limit = config->eager_limit,
                          .connect_timeout = config->connect_timeout,
                          .driver = driver,
                          .pid = pid,
                          .direct_after = config->direct_after ? config->direct_after
                                          : config->link_after ? config->link_after
                                                               : NF_NEVER,
                          .pool = config->pool,
                          .pool_size = config->pool_size,
                          .due = NF_NEVER,
                          .done_end = &s->done};
    s->submissions = (struct ring){
        .words = &header->submissions, .data = (char *)header + SUBMISSION_RING, .size = RING_SIZE};
    s->inbound = (struct ring){
        .words = &header->completions, .data = (char *)header + COMPLETION_RING, .size = RING_SIZE};
    struct link *lists[] = {&s->pending,     &s->fenced,     &s->closes,      &s->discards, &s->backlog,
                            &s->over_budget, &s->settling,   &s->held,        &s->claimed,  &s->watched_rings,
                            &s->ready_runs,  &s->pairs,      &s->to_transmit, &s->corked,   &s->readable,
                            &s->departed,    &s->superseded, &s->owing,       NULL};
    for (struct link **list = lists; *list; list++) list_init(*list);
    store_relaxed(&header->takes_pushes, 1);
    sockets_init(&s->sockets, config->link_after ? config->lender : -1);
    queue_init(&s->posted, true);
    queue_init(&s->tentative, true);
    queue_init(&s->unexpected, false);
    /* With this reserve, the session mostly survives a full ring while the process is out of memory. */
    return outbox_reserve(s, MAX_INLINE);
}

void session_fail(struct session *s, const char *reason) {
    if (s->state == SESSION_FAILED) return;
    s->state = SESSION_FAILED;
    s->failure = reason;
    s->due = NF_NEVER;
    pairs_unlink(s);
    while (!list_empty(&s->pending)) {
        nf_request *request = container_of(s->pending.next, nf_request, pending);
        if (request->state == NF_EXPOSED) {
            direct_ring_disconnect(s, request->life, NF_FAILED, reason);
            continue;
        }
        if (request->kind == NF_COLLECTIVE) { /* it ends after its transfers */
            list_remove(&request->pending);
            continue;
        }
        /* session_free frees the claimed messages. */
        if (request->message) list_insert(&s->claimed, &request->message->claimed);
        request->message = NULL;
        request_finish(s, request, NF_FAILED, reason);
    }
    collective_resume(s);
}

static void free_lives(struct session *s) {
    for (struct keyed *item = table_clear(&s->lives), *next; item; item = next) {
        struct life *life = container_of(item, struct life, handle);
        next = item->next;
        free(life->in);
        free(life->out);
        pair_free(s, life->pair);
        free(life);
    }
}

void session_free(struct session *s) {
    messages_free(s);
    retired_free(s);
    directory_free_contacts(s);
    free_lives(s);
    free(s->regions);
    direct_rings_free(s);
    table_clear(&s->ids);
    free(s->overflow);
    free(s->spare_run);
    free(s->scratch);
}
