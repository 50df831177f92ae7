/* Changes the state of a request, and with it the queues and the counts that each state implies. */
#include "state/state.h"

void request_enter(struct session *s, nf_request *request) {
    request->envelope.order = ++s->serial;
    list_init(&request->waiting);
    list_insert(&s->pending, &request->pending);
    s->close_count += request->kind == NF_CLOSE;
    s->pending_count++;
    publish_pending(s);
}

static bool is_unsent(const nf_request *request, enum nf_state state) {
    return request->kind == NF_SEND && (state == NF_UNBOUND || state == NF_QUEUED);
}

/* A flush or a close counts in `progress` the earlier sends that it waits for. Both wait for unsent ones. A
 * flush also waits for exposed ones, which the daemon cannot see. A close does not, as it ends those
 * itself. */
static void count_ahead(struct session *s, const nf_request *send, int unsent, int exposed) {
    s->unsent += unsent;
    s->exposed += exposed;
    for (struct link *link = s->fenced.prev; link != &s->fenced; link = link->prev) {
        nf_request *fenced = container_of(link, nf_request, waiting);
        if (fenced->envelope.order < send->envelope.order) break;
        fenced->progress += unsent + (fenced->kind == NF_FLUSH ? exposed : 0);
    }
}

/* A send on direct links counts as exposed, since the daemon does not know of it. */
void request_link(struct session *s, nf_request *send, bool linked) {
    count_ahead(s, send, 0, linked ? 1 : -1);
    send->flags ^= LINKED;
}

static struct queue *queue_for(struct session *s, enum nf_state state) {
    if (state == NF_POSTED) return &s->posted;
    return state == NF_TENTATIVE || state == NF_HELD ? &s->tentative : NULL;
}

void request_move(struct session *s, nf_request *request, enum nf_state state, struct link *list) {
    struct queue *from = queue_for(s, request->state), *to = queue_for(s, state);
    if (from != to) {
        if (from) queue_remove(from, &request->envelope);
        if (to) queue_add(to, &request->envelope);
        if (peer_of(request)) peer_of(request)->posted += (to == &s->posted) - (from == &s->posted);
        store_relaxed(&s->header->posted, s->posted.count);
    }
    int unsent = is_unsent(request, state) - is_unsent(request, request->state);
    int exposed = (state == NF_EXPOSED) - (request->state == NF_EXPOSED);
    if (unsent || exposed) count_ahead(s, request, unsent, exposed);
    list_remove(&request->waiting);
    if (list) list_insert(list, &request->waiting);
    request->state = state;
}

/* The format of the ring requires ids that are even and rising. */
int64_t request_id(struct session *s, nf_request *request) {
    if (!request->id.key) table_add(&s->ids, &request->id, s->last_id += 2);
    return request->id.key;
}

nf_request *request_find(struct session *s, int64_t id) {
    struct keyed *found = table_find(&s->ids, id);
    return found ? container_of(found, nf_request, id) : NULL;
}

/* A send keeps its slot in the pair until it finishes, even if the daemon has taken the transfer over. */
static void pair_release(nf_request *send) {
    send->life->pair->sends[slot_of(send->offer)] = NULL;
    send->life->pair->open--;
}

void request_finish(struct session *s, nf_request *request, enum nf_status status, const char *reason) {
    request_move(s, request, NF_DONE, NULL);
    if (request->id.key) table_remove(&s->ids, &request->id);
    if (request->flags & LINKED) request_link(s, request, false);
    if (request->offer) pair_release(request);
    if (request->life) {
        request->handle = request->life->handle.key;
        request->life->uses--;
        request->life = NULL;
    }
    list_remove(&request->pending);
    s->close_count -= request->kind == NF_CLOSE;
    s->pending_count--;
    publish_pending(s);
    if (request->kind == NF_SEND && status == NF_OK) count_sent(s, request->size);
    request->status = status;
    request->reason = reason;
    if (request->flags & DETACHED) {
        free(request);
    } else if (request->run) {
        request->next = request->run->finished;
        request->run->finished = request;
        run_mark_ready(s, request->run);
    } else if (request != s->starting) {
        s->completions++;
        *s->done_end = request;
        s->done_end = &request->next;
    }
}
