/* Failures: saying their causes, and finding those that no completion would carry.
 *
 * An injected send has no context for an error entry, and the libraries would follow the null pointer. A peek
 * for a dead peer only misses, and a wildcard receive outlives every sender. A rank may be waiting for its
 * launcher when its daemon dies. Each would leave the job to hang, so it is a fault, which the next send or
 * read of a completion queue returns. */
#include "provider.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    RELAY_TIME = 500,   /* milliseconds */
    LOOK_TIME = 100000, /* microseconds between looks for a fault */
    SLICE = 1024,       /* operations, or peers, in one look */
};

static const char NEVER_REACHED[] = ". If that rank still runs, its daemon has not joined this one, or has "
                                    "the same name: see `fabricctl status` on both";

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

/* The daemon's words for a node that it has failed to dial go on with the cause and the fix. */
static bool needs_advice(struct endpoint *ep, nf_contact *lost, const char *cause) {
    return !nf_ending(ep->attachment.library, lost, 0) && !strstr(cause, "is not connected: ");
}

/* MPI libraries print an error's number at best. */
void fault_explain(struct endpoint *ep, nf_contact *lost, const char *cause) {
    if (cause == ep->complaint) return;
    ep->complaint = cause;
    if (lost)
        complain("%s: lost \"%s\": %s%s", ep->attachment.address, lost->address, cause,
                 needs_advice(ep, lost, cause) ? NEVER_REACHED : "");
    else
        complain("%s: %s", ep->attachment.address, cause);
}

/* A rank that has finalized was free to leave messages unreceived. The words are the daemon's. */
void fault_raise(struct endpoint *ep, nf_contact *lost, const char *cause) {
    if (lost && !strcmp(cause, "it was closed")) return;
    fault_explain(ep, lost, cause);
    ep->fault = lost ? FI_EHOSTUNREACH : FI_EIO;
}

int fault_take(struct endpoint *ep) {
    int fault = ep->fault;
    ep->fault = 0;
    return -fault;
}

static void ask_after(struct endpoint *ep, nf_contact *peer) {
    struct operation *op = operation_new(ep->domain, NULL, FI_INJECT | FI_PEEK);
    if (!op) return;
    op->request = (nf_request){.kind = NF_REACH, .envelope.source = peer};
    ep->asking = true;
    operation_start(ep, op);
}

static bool waits_for_anyone(struct endpoint *ep) {
    struct link *link = ep->pending.next;
    for (int seen = 0; seen < SLICE && link != &ep->pending; seen++, link = link->next) {
        const struct operation *op = operation_of(link);
        if (op->flags & FI_RECV && op->flags & FI_TAGGED && !op->request.user) return true;
    }
    return is_peeking(ep) && !ep->missed.envelope.source;
}

/* Addresses are `node/job.rank`. */
static bool is_of_this_job(struct endpoint *ep, const char *address) {
    const char *own = strchr(ep->attachment.address, '/'), *other = strchr(address, '/');
    return other && !strncmp(own, other, (size_t)(strrchr(own, '.') - own) + 1);
}

/* Only the job's own ranks count: one that has disconnected may die as it likes. */
static void look_for_the_dead(struct endpoint *ep) {
    nf_contact *peer;
    for (size_t seen = 0; seen < SLICE && seen < ep->av->count && !ep->fault; seen++) {
        fi_addr_t number = ep->next_peer++ % ep->av->count;
        if (!is_of_this_job(ep, ep->av->peers[number].address) || av_contact(ep, number, &peer)) continue;
        const char *ending = nf_ending(ep->attachment.library, peer, 0);
        if (ending) fault_raise(ep, peer, ending);
    }
}

void fault_look(struct endpoint *ep, int64_t now) {
    ep->next_look = now + LOOK_TIME;
    nf_contact *lost = NULL;
    const char *cause = nf_take_discard(ep->attachment.library, &lost);
    if (ep->failed)
        fault_raise(ep, NULL, ep->attachment.control.cause);
    else if (cause)
        fault_raise(ep, lost, cause);
    else if (is_peeking(ep) && ep->missed.envelope.source && !ep->asking)
        ask_after(ep, ep->missed.envelope.source);
    else if (waits_for_anyone(ep))
        look_for_the_dead(ep);
}
