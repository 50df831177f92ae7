/* Turning failures into errors of the operations that they concern, and printing their causes.
 *
 * The client library fails a send or a receive whose peer has gone. That leaves three ways for a job to hang:
 * a peek for a dead peer merely misses, a receive from any source waits though its sender is dead, and a send
 * may be lost after its call has returned. So an idle port checks for these every CHECK_INTERVAL. */
#include "fault.h"
#include "port.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

enum {
    DRAIN_TIME = 500,        /* milliseconds to wait for the launcher to read a line from stderr */
    CHECK_INTERVAL = 100000, /* microseconds between calls of fault_check */
    BATCH = 1024,            /* the most operations, or peers, that one check examines */
    /* An MPI program is told of a lost send once it has finished nothing for this many checks: */
    IDLE_CHECKS = 10,     /* while it waits for no operation of the provider's */
    WAITING_CHECKS = 100, /* while it waits for one */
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

void print_error(const char *format, ...) {
    char line[4 * MAX_CAUSE];
    va_list arguments;
    va_start(arguments, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): a false alarm, given several files at once
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    (void)fprintf(stderr, PROVIDER_NAME ": %s\n", line);
    /* The MPI library is probably about to abort, and its launcher may then drop unread output. So if stderr
     * is a pipe, wait until the line has been read. */
    struct stat file;
    int unread = !fstat(STDERR_FILENO, &file) && S_ISFIFO(file.st_mode);
    for (int waited = 0; unread && waited < DRAIN_TIME && !ioctl(STDERR_FILENO, FIONREAD, &unread); waited++)
        usleep(1000);
}

/* A peer that has our node's name, but was never seen on our daemon, may be on a second daemon of that
 * name. */
static bool may_share_node_name(struct port *port, nf_contact *peer) {
    const char *own = port->attachment.address;
    return !strncmp(own, peer->address, name_length(own) + 1) && !nf_ending(port->library, peer, 0);
}

/* MPI libraries print at most an error's number, so the provider prints the cause itself. */
static void print_cause(struct port *port, struct loss loss) {
    if (loss.cause == port->faults.last_cause) return;
    port->faults.last_cause = loss.cause;
    if (loss.peer)
        print_error("%s: lost \"%s\": %s%s", port->attachment.address, loss.peer->address, loss.cause,
                    may_share_node_name(port, loss.peer) ? SAME_NAME_HINT : "");
    else
        print_error("%s: %s", port->attachment.address, loss.cause);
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
    print_error("%s: refused by \"%s\": %s", port->attachment.address, op->request.envelope.source->address,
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
    else if (!op->error) /* if it is set, fail_wildcards has cancelled the request */
        op->error = FI_ECANCELED;
    if (status == NF_LIMIT || status == NF_NO_MEMORY) op->error = FI_ENOMEM;
    return true;
}

/* A peer that closed in good order was entitled to leave messages unreceived, so that is no loss. */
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

/* libfabric reports such a loss as an error completion without a context. */
static void report_lost_send(struct port *port) {
    struct endpoint *ep = sender_to(port, port->faults.unreported.peer);
    struct operation *op = ep ? operation_new(ep, NULL, FI_SEND) : NULL;
    if (op) {
        fault_from_loss(port, op, port->faults.unreported);
        operation_report(port, op);
    }
    port->faults.unreported.cause = NULL;
}

/* An MPI library aborts on an error completion without a context, whatever the program's error handler. So
 * under MPI the loss is held back, and the program's next operation with that peer fails with it. */
static void note_loss(struct port *port, struct loss loss) {
    if (has_closed(port, loss.peer) || !sender_to(port, loss.peer)) return;
    print_cause(port, loss);
    port->faults.unreported = loss;
    if (port->job.library == OTHER_LIBRARY) report_lost_send(port);
}

/* The program may never start another operation with the lost peer: the rank may be waiting for its launcher,
 * or for a third rank that waits for the lost message. So a rank that stays idle gets the fatal completion
 * after all. */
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
    /* The send was refused only to report that messages to an earlier port of the peer's name were lost. This
     * is one of the provider's own messages and an operation depends on it, so it is sent again. */
    *send = (nf_request){
        .kind = NF_SEND, .buffer = send->buffer, .capacity = send->capacity, .envelope = send->envelope};
    operation_launch(port, op);
}

/* Sends to a dead rank fail at once, without a new look-up, since another job may have taken its name. */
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

/* The endpoint on which the program receives or peeks from any source, or NULL if there is none. */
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

/* A dead rank fails the receives from any source that are pending when its death is found. It does so only
 * once, so that the program can go on with the survivors, unless all other ranks are dead. Processes of other
 * jobs do not count: after MPI_Comm_disconnect they may end in any way. */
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
