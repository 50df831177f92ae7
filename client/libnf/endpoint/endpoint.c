/* Opening and ending an endpoint, and the calls of nf.h that do not wait. */
#include "endpoint/endpoint.h"

#include <errno.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

static int64_t tell_time(struct session *s) {
    const int64_t *clock = container_of(s, nf_endpoint, session)->config.clock;
    return clock ? *clock : monotonic();
}

/* Up to a tick behind, and cheaper to read. */
static int64_t roughly_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static int64_t read_process(int64_t pid, const struct iovec here[2], const struct iovec there[2]) {
    return process_vm_readv((pid_t)pid, here, 2, there, 2, 0);
}

static const struct driver DRIVER = {tell_time, read_process};

/* Beginning and ending. */

nf_endpoint *nf_open(const struct nf_config *config) {
    if (config->arena_size < COMPLETION_RING + RING_SIZE ||
        ((struct arena_header *)config->arena)->magic != ARENA_MAGIC) {
        errno = EPROTO;
        return NULL;
    }
    nf_endpoint *ep = malloc(sizeof *ep);
    if (!ep) return NULL;
    *ep = (nf_endpoint){.config = *config, .poke = -1, .alarm = NF_NEVER, .deserted = true};
    ep->spinner.least = ep->spinner.limit = config->spin;
    int error = session_init(&ep->session, config, &DRIVER, getpid()) ? 0 : ENOMEM;
    if (!error && !config->clock && (ep->poke = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) < 0) error = errno;
    if (!error && !config->clock) {
        /* The thread must take no signal, or Ctrl-C would not interrupt the program's own wait. */
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        ep->running = true;
        if ((error = pthread_create(&ep->thread, NULL, attend, ep))) ep->running = false;
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    if (!error) return ep;
    nf_destroy(ep);
    errno = error;
    return NULL;
}

void nf_fail(nf_endpoint *ep) {
    struct session *s = enter(ep);
    session_catch_up(s);
    session_fail(s, NULL);
    leave(ep);
}

void nf_stop(nf_endpoint *ep) {
    session_fail(enter(ep), NULL);
    bool running = ep->running;
    ep->running = false;
    ring_peer_of(ep->config.own);
    leave(ep);
    if (running) pthread_join(ep->thread, NULL);
    enter(ep);
    dismiss_leader(ep);
    close(ep->poke);
    sockets_free(&ep->session.sockets);
    ep->poke = ep->config.own = ep->config.daemon = ep->config.thread = -1;
    leave(ep);
}

void nf_destroy(nf_endpoint *ep) {
    nf_stop(ep);
    session_free(&ep->session);
    free(ep);
}

/* Requests. */

int nf_inject(nf_endpoint *ep, nf_contact *to, int64_t context, int64_t tag, const void *data, int64_t size) {
    struct session *s = enter(ep);
    if (ring_ready(&s->inbound)) session_catch_up(s); /* the life may have ended */
    if (s->wants_acks) session_catch_up(s);
    int sent = send_inject(s, (struct contact *)to, context, tag, data, size);
    if (!list_empty(&s->talking)) session_resume(s); /* a link may have broken under it */
    sent += sent && s->done;
    announce(ep);
    unlock(ep);
    return sent;
}

int nf_take(nf_endpoint *ep, struct nf_envelope *envelope, struct nf_room *room) {
    int taken = session_take(enter(ep), envelope, room);
    if (!taken && !(room->flags & NF_IMMEDIATE) && linger(ep))
        taken = session_take(&ep->session, envelope, room);
    announce(ep);
    unlock(ep);
    return taken;
}

bool nf_start(nf_endpoint *ep, nf_request *request) {
    struct session *s = enter(ep);
    session_start(s, request);
    bool over = request->state == NF_DONE;
    if (!over) request->since = roughly_now();
    for (int round = 0; round < LONGEST_WORK && request->kind == NF_COLLECTIVE && request->state != NF_DONE;
         round++) {
        announce(ep);
        if (!linger(ep) || session_step(s, true) <= 0) break;
    }
    leave(ep);
    return over;
}

void nf_cancel(nf_endpoint *ep, nf_request *request, bool abandon) {
    struct session *s = enter(ep);
    if (!abandon) session_catch_up(s); /* its match may lie unread */
    session_cancel(s, request, abandon);
    leave(ep);
}

bool nf_put_back(nf_endpoint *ep, nf_request *request) {
    struct session *s = enter(ep);
    bool kept = true;
    if (request->kind == NF_RECEIVE)
        kept = s->state != SESSION_OPEN || receive_put_back(s, request);
    else if (list_empty(&peer_of(request)->discard))
        list_insert(&s->discards, &peer_of(request)->discard);
    if (s->state != SESSION_FAILED) session_resume(s);
    leave(ep);
    return kept;
}

nf_request *nf_reap(nf_endpoint *ep, int64_t *count) {
    *count = atomic_load_explicit(&ep->reaped, memory_order_relaxed);
    if (*count == atomic_load_explicit(&ep->completions, memory_order_relaxed)) return NULL;
    enter(ep);
    nf_request *batch = reap(ep, count);
    unlock(ep);
    return batch;
}

/* Names, and what `fabricctl why` asks. */

nf_contact *nf_contact_at(nf_endpoint *ep, const char *address) {
    struct contact *contact = directory_contact(enter(ep), address, strlen(address));
    leave(ep);
    return (nf_contact *)contact;
}

bool nf_forget(nf_endpoint *ep, bool (*let_go)(nf_contact *, void *), void *argument) {
    bool done = directory_forget(enter(ep), let_go, argument);
    leave(ep);
    return done;
}

bool nf_region(nf_endpoint *ep, int64_t number, void *base, int64_t size) {
    bool kept = directory_region(enter(ep), number, base, size);
    leave(ep);
    return kept;
}

static struct nf_info inspect(const nf_request *request) {
    struct life *life = request->message ? request->message->life : request->life;
    bool listed = request->state != NF_DONE && !list_empty(&request->waiting);
    return (struct nf_info){request->state, life ? &life->contact->public : request->envelope.source,
                            life ? life->handle.key : request->handle,
                            .absent = listed && (request->state == NF_UNBOUND || request->state == NF_POSTED),
                            .over_budget =
                                listed && request->state == NF_ANNOUNCED && request->kind == NF_SEND};
}

struct nf_info nf_inspect(nf_endpoint *ep, const nf_request *request) {
    enter(ep);
    struct nf_info info = inspect(request);
    leave(ep);
    return info;
}

int64_t nf_transfers(nf_endpoint *ep, const nf_request *collective, struct nf_transfer *out, int64_t room) {
    int64_t count = 0, next = 0;
    enter(ep);
    for (const nf_request *transfer; (transfer = collective_transfer(collective, &next));)
        if (count++ < room) *out++ = (struct nf_transfer){transfer->kind, transfer->size, inspect(transfer)};
    leave(ep);
    return count;
}

int64_t nf_pending(nf_endpoint *ep, void **users, int64_t room) {
    struct session *s = enter(ep);
    for (struct link *link = s->pending.next; link != &s->pending && room-- > 0; link = link->next)
        *users++ = container_of(link, nf_request, pending)->user;
    int64_t count = s->pending_count;
    leave(ep);
    return count;
}

int64_t nf_unexpected(nf_endpoint *ep, struct nf_envelope *out, int64_t room) {
    struct queue *queue = &enter(ep)->unexpected;
    int64_t count = 0;
    for (struct link *link = queue->entries.next; link != &queue->entries; link = link->next) {
        const struct message *message = container_of(entry_of(link), struct message, envelope);
        if (message->state == MESSAGE_EXPOSED && !direct_stands(message, false)) continue;
        if (count++ < room)
            *out++ = (struct nf_envelope){message->envelope.source, message->envelope.context,
                                          message->envelope.tag, 0};
    }
    leave(ep);
    return count;
}

bool nf_was_behind(nf_endpoint *ep) {
    struct session *s = enter(ep);
    bool behind = s->behind;
    s->behind = false;
    leave(ep);
    return behind;
}

const char *nf_ending(nf_endpoint *ep, nf_contact *contact, int64_t handle) {
    struct session *s = enter(ep);
    struct contact *known = (struct contact *)contact;
    struct life *life = handle ? directory_life_of(s, known, handle) : known->life ? NULL : known->last;
    const char *ending = life ? life->ending : NULL;
    leave(ep);
    return ending;
}

const char *nf_take_discard(nf_endpoint *ep, nf_contact **contact) {
    struct session *s = enter(ep);
    struct contact *known = (struct contact *)*contact;
    if (!known && !list_empty(&s->discards)) known = container_of(s->discards.next, struct contact, discard);
    const char *reason = known && !list_empty(&known->discard) ? known->last->ending : NULL;
    if (reason) list_remove(&known->discard);
    *contact = (nf_contact *)known;
    leave(ep);
    return reason;
}
