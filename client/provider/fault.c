/* Failures: turning them into errors of the operations that they concern, and saying their causes.
 *
 * The library fails a send or a receive whose peer has gone. But a peek for a dead peer only misses, a
 * receive from any source outlives every sender, and a send may be lost after it has returned. Each would
 * leave a job to hang, so an idle port looks for them now and then. */
#include "fault.h"
#include "port.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

enum {
    RELAY_TIME = 500,        /* milliseconds */
    CHECK_INTERVAL = 100000, /* microseconds between looks for a fault */
    BATCH = 1024,            /* operations, or peers, in one look */
    /* Looks in which an MPI program has finished nothing, before it is told of a lost send regardless: */
    IDLE_CHECKS = 10,     /* if it waits for no operation of ours */
    WAITING_CHECKS = 100, /* if it does */
};

static const char SAME_NAME_HINT[] =
    ". If that rank runs on another machine, its daemon has the same name: see "
    "`fabricctl status` on both";

static const struct {
    int error;
    const char *cause;
} REFUSED[REFUSALS] = {
    [NO_ENDPOINT] = {FI_EHOSTUNREACH, "the endpoint was closed"},
    [NO_KEY] = {FI_ENOKEY, "it has registered no memory under that key"},
    [NO_RIGHT] = {FI_EACCES, "its endpoint or its memory region does not allow that kind of access"},
    [OUT_OF_RANGE] = {FI_EACCES, "the access reaches outside the memory that it has registered"},
    [MALFORMED] = {FI_EIO, "the request or its answer makes no sense. Does it run the same provider?"},
};

void complain(const char *format, ...) {
    char line[4 * MAX_CAUSE];
    va_list arguments;
    va_start(arguments, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it errs when it checks several files at once
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    (void)fprintf(stderr, PROVIDER_NAME ": %s\n", line);
    /* The MPI library is about to abort, and its launcher may then drop what it has not yet read. */
    struct stat file;
    int unread = !fstat(STDERR_FILENO, &file) && S_ISFIFO(file.st_mode);
    for (int waited = 0; unread && waited < RELAY_TIME && !ioctl(STDERR_FILENO, FIONREAD, &unread); waited++)
        usleep(1000);
}

static bool may_be_on_namesake_node(struct port *port, nf_contact *peer) {
    const char *own = port->attachment.address;
    return !strncmp(own, peer->address, name_length(own) + 1) && !nf_ending(port->library, peer, 0);
}

/* MPI libraries print an error's number at best. */
static void print_cause(struct port *port, struct loss loss) {
    if (loss.cause == port->faults.last_cause) return;
    port->faults.last_cause = loss.cause;
    if (loss.peer)
        complain("%s: lost \"%s\": %s%s", port->attachment.address, loss.peer->address, loss.cause,
                 may_be_on_namesake_node(port, loss.peer) ? SAME_NAME_HINT : "");
    else
        complain("%s: %s", port->attachment.address, loss.cause);
}

void fault_from_loss(struct port *port, struct operation *op, struct loss loss) {
    print_cause(port, loss);
    op->error = loss.peer ? FI_EHOSTUNREACH : FI_EIO;
    op->cause = loss.cause;
    port->faults.reported = true;
}

void fault_from_refusal(struct port *port, struct operation *op, enum refusal refusal) {
    op->error = REFUSED[refusal].error;
    op->cause = REFUSED[refusal].cause;
    if (op->cause == port->faults.last_cause) return;
    port->faults.last_cause = op->cause;
    complain("%s: refused by \"%s\": %s", port->attachment.address, op->request.envelope.source->address,
             op->cause);
}

static struct loss loss_of(const struct port *port, const nf_request *request) {
    bool of_peer = request->status == NF_LOST || request->status == NF_DISCARDED;
    const char *cause = port->failed ? port->attachment.control.cause : "no reason is known";
    return (struct loss){of_peer ? request->envelope.source : NULL,
                         request->reason ? request->reason : cause};
}

bool fault_from_request(struct port *port, struct operation *op) {
    enum nf_status status = op->request.status;
    if (status == NF_OK) return false;
    if (status != NF_CANCELLED)
        fault_from_loss(port, op, loss_of(port, &op->request));
    else if (!op->error) /* or we have cancelled it ourselves, for a death */
        op->error = FI_ECANCELED;
    if (status == NF_LIMIT || status == NF_NO_MEMORY) op->error = FI_ENOMEM;
    return true;
}

/* A peer that has closed was free to leave messages unreceived. */
static bool has_closed(struct port *port, nf_contact *peer) {
    return peer && nf_ending(port->library, peer, 0) && !peer->died;
}

/* Losses that have no operation. */

static bool has_sent_to(const struct endpoint *ep, const nf_contact *contact) {
    for (size_t i = 0; i < ep->av->count; i++)
        if (ep->av->peers[i].contact == contact && ep->av->peers[i].sent_to) return true;
    return false;
}

static struct endpoint *sender_to(const struct port *port, const nf_contact *contact) {
    for (int number = 0; number < MAX_ENDPOINTS; number++) {
        struct endpoint *ep = port->endpoints[number];
        if (ep && ep->enabled && ep->transmit.cq && (!contact || has_sent_to(ep, contact))) return ep;
    }
    return NULL;
}

/* As libfabric has it, this is an error completion with no context. */
static void report_lost_send(struct port *port) {
    struct endpoint *ep = sender_to(port, port->faults.unreported.peer);
    struct operation *op = ep ? operation_new(ep, NULL, FI_SEND) : NULL;
    if (op) {
        fault_from_loss(port, op, port->faults.unreported);
        operation_report(port, op);
    }
    port->faults.unreported.cause = NULL;
}

/* An MPI library takes that completion for fatal, whatever the program's error handler. So there it waits:
 * the program's next operation with that peer will fail, and carry the news. */
static void note_loss(struct port *port, struct loss loss) {
    if (has_closed(port, loss.peer) || !sender_to(port, loss.peer)) return;
    print_cause(port, loss);
    port->faults.unreported = loss;
    if (port->job.library == OTHER_LIBRARY) report_lost_send(port);
}

/* There may be no such operation, if the rank waits for its launcher, or for a third rank that in turn waits
 * for the lost message. */
static void report_if_stuck(struct port *port) {
    port->faults.idle_checks = port->finished == port->faults.finished ? port->faults.idle_checks + 1 : 0;
    port->faults.finished = port->finished;
    if (port->faults.idle_checks >= (port->awaited || is_peeking(port) ? WAITING_CHECKS : IDLE_CHECKS))
        report_lost_send(port);
}

void fault_end_silent_send(struct port *port, struct operation *op) {
    nf_request *send = &op->request;
    if (send->status != NF_OK && send->status != NF_CANCELLED) note_loss(port, loss_of(port, send));
    if (send->status != NF_DISCARDED || !(send->envelope.context & CONTEXT_OWN)) {
        operation_free(port, op);
        return;
    }
    /* It has only brought the news of an earlier life of its peer. An operation depends on it, so it goes
     * again. */
    *send = (nf_request){
        .kind = NF_SEND, .buffer = send->buffer, .capacity = send->capacity, .envelope = send->envelope};
    operation_launch(port, op);
}

/* A rank that has died is not looked for again, since its name may be another job's by now. */
struct loss fault_known_loss(struct port *port, const struct peer *peer) {
    if (port->failed) return (struct loss){NULL, port->attachment.control.cause};
    if (port->faults.unreported.cause && port->faults.unreported.peer == peer->contact)
        return port->faults.unreported;
    const char *ending = peer->reopened ? NULL : nf_ending(port->library, peer->contact, 0);
    return (struct loss){peer->contact, ending && peer->contact->died ? ending : NULL};
}

/* Peeks. */

static void peer_checked(struct port *port, struct operation *op) {
    port->faults.checking_peer = false;
    if (op->request.status == NF_LOST && !has_closed(port, op->request.envelope.source))
        port->faults.peek_loss = loss_of(port, &op->request);
    operation_free(port, op);
}

static void check_peer(struct port *port, nf_contact *peer) {
    struct operation *op = operation_own(port, peer_checked);
    if (!op) return;
    op->request = (nf_request){.kind = NF_REACH, .envelope.source = peer};
    port->faults.checking_peer = true;
    operation_launch(port, op);
}

/* Receives and peeks from any source. */

static bool is_wildcard(const struct operation *op) {
    return op->ep && op->flags & FI_RECV && op->flags & FI_TAGGED && !op->request.user;
}

/* The endpoint on which the program waits for any source, if it does. */
static struct endpoint *wildcard_endpoint(struct port *port) {
    struct link *link = port->pending.next;
    for (int seen = 0; seen < BATCH && link != &port->pending; seen++, link = link->next)
        if (is_wildcard(operation_of(link))) return operation_of(link)->ep;
    int64_t number = target_of(port->missed.envelope.context);
    return is_peeking(port) && !port->missed.envelope.source ? port->endpoints[number] : NULL;
}

/* Addresses are `node/job.rank`. */
static bool is_of_this_job(const struct port *port, const char *address) {
    const char *own = strchr(port->attachment.address, '/'), *dot = strrchr(own, '.');
    return address && dot && !strncmp(own, strchr(address, '/'), (size_t)(dot - own) + 1);
}

static void fail_wildcards(struct endpoint *ep, struct loss loss) {
    struct port *port = ep->port;
    if (is_peeking(port) && !port->missed.envelope.source) port->faults.peek_loss = loss;
    for (struct link *link = port->pending.next; link != &port->pending; link = link->next) {
        struct operation *op = operation_of(link);
        if (op->ep != ep || !is_wildcard(op)) continue;
        nf_cancel(port->library, &op->request, false);
        if (nf_inspect(port->library, &op->request).state == NF_DONE && op->request.status == NF_CANCELLED)
            fault_from_loss(port, op, loss);
    }
}

/* Only the job's own ranks count: one that has disconnected may die as it likes. A death fails the receives
 * that wait at that time. The program may then go on with the survivors, if there are any. */
static void check_for_dead_ranks(struct endpoint *ep) {
    struct port *port = ep->port;
    for (size_t seen = 0; seen < BATCH && seen < ep->av->count; seen++) {
        fi_addr_t number = port->faults.next_peer++ % ep->av->count;
        struct peer *peer;
        if (!is_of_this_job(port, ep->av->peers[number].address) || av_peer(ep, number, &peer)) continue;
        const char *ending = nf_ending(port->library, peer->contact, 0);
        if (!ending || !peer->contact->died) continue;
        if (peer->death_reported && port->faults.dead_ranks != port->job.size - 1) continue;
        port->faults.dead_ranks += !peer->death_reported;
        peer->death_reported = true;
        fail_wildcards(ep, (struct loss){peer->contact, ending});
        return;
    }
}

void fault_check(struct port *port, int64_t now) {
    port->faults.next_check = now + CHECK_INTERVAL;
    struct loss loss = {0};
    struct endpoint *ep;
    if (port->failed) {
        if (!port->faults.reported) note_loss(port, (struct loss){NULL, port->attachment.control.cause});
    } else if ((loss.cause = nf_take_discard(port->library, &loss.peer))) {
        note_loss(port, loss);
    } else if (is_peeking(port) && port->missed.envelope.source && !port->faults.checking_peer) {
        check_peer(port, port->missed.envelope.source);
    } else if ((ep = wildcard_endpoint(port))) {
        check_for_dead_ranks(ep);
        if (port->faults.unreported.cause && !port->faults.reported)
            fail_wildcards(ep, port->faults.unreported);
    }
    if (port->faults.unreported.cause && !port->faults.reported) report_if_stuck(port);
    operation_collect(port);
}
