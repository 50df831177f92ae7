/* The port: a domain's attachment to the daemon, under its rank's name, and the threads that serve it. */
#include "port.h"
#include "address.h"
#include "one_sided.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/utsname.h>

enum { NAME_ATTEMPTS = 4 };
enum {
    CONNECT_TIMEOUT = 60000000
}; /* microseconds to wait for a daemon or a peer, as all ranks start at once */

/* The watcher thread. It answers `fabricctl why`, and fails the port when the control socket closes. */
static void *watch(void *argument) {
    struct port *port = argument;
    for (enum control_event event; !attachment_receive(&port->attachment, &event);)
        if (event == CONTROL_WHY) why_report(port);
    port->failed = true;
    nf_fail(port->library);
    lock_domain(port->domain);
    operation_collect(port); /* the program may be asleep on a wait object */
    unlock_domain(port->domain);
    return NULL;
}

/* The client library's background thread calls this, so that a target serves reads and writes while it
 * computes. */
static void serve(void *argument) {
    struct port *port = argument;
    lock_domain(port->domain);
    operation_collect(port);
    unlock_domain(port->domain);
}

/* The watcher thread blocks all signals, so that they go to the program's own threads. */
static int start_threads(struct port *port) {
    struct nf_config *config = &port->attachment.config;
    config->connect_timeout = CONNECT_TIMEOUT;
    port->library = port->attachment.library = nf_open(config);
    int error = port->library ? 0 : errno;
    if (!error) nf_serve_with(port->library, serve, port);
    if (!error && !(port->self = nf_contact_at(port->library, port->attachment.address))) error = ENOMEM;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!error) error = pthread_create(&port->watcher, NULL, watch, port);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    // NOLINTNEXTLINE(*-mt-unsafe)
    if (error) print_error("cannot start the endpoint's threads: %s. %s", strerror(error), remedy_for(error));
    return -error;
}

static void detach(struct attachment *attachment) {
    if (attachment->library) nf_destroy(attachment->library);
    attachment->library = NULL;
    attachment_close(attachment);
    attachment_free(attachment);
}

static int attach(struct attachment *attachment, const char *name, const struct job *job) {
    attachment_init(attachment, CONNECT_TIMEOUT, NULL);
    membership_find(&attachment->membership, job->name, job->size);
    int error = control_find(&attachment->control);
    if (!error) error = control_connect(&attachment->control, attachment->control.path);
    return error ? error : attachment_open(attachment, name);
}

/* Attaches under the name `job.rank`. The job's part is replaced by a digest if the address would be too
 * long, or if the name is taken, by another domain of this rank or by another job of the same name. */
static int attach_as_rank(struct attachment *attachment, const struct job *job) {
    static _Atomic uint32_t clashes;
    struct job renamed = *job;
    for (int attempt = 1;; attempt++) {
        char name[MAX_NAME + 1];
        (void)snprintf(name, sizeof name, "%s.%ld", renamed.name, job->rank);
        int error = attach(attachment, name, job);
        bool too_long = !error && attempt == 1 && !address_is_plain(attachment->address);
        if (!too_long && (error != EADDRINUSE || attempt == NAME_ATTEMPTS)) return error;
        detach(attachment);
        job_digest_name(&renamed, error ? (uint64_t)getpid() << 32 | ++clashes : 0);
    }
}

/* Suggests `fabricctl exec` only for a job on one machine: its private daemon does not run on the other
 * machines. */
static void print_no_daemon(const char *cause) {
    struct rank_info rank_info;
    rank_info_find(&rank_info, (struct strings){0}, true);
    struct utsname host;
    if ((rank_info.spread || secure_getenv("SLURM_STEP_ID")) && !uname(&host))
        print_error("on %s, %s. Every node of the job needs a daemon", host.nodename, cause);
    else
        print_error("%s, or use `fabricctl exec`", cause);
}

int port_open(struct domain *domain, const struct job *job, const char *name) {
    struct port *port = calloc(1, sizeof *port);
    if (!port) return -FI_ENOMEM;
    port->domain = domain;
    port->job = *job;
    port->done_end = &port->done;
    port->missed.finished = -1;
    /* Ids start from the clock, so that a late reply to an earlier port of this name matches no request. */
    port->last_id = monotonic() << 10;
    list_init(&port->pending);
    list_init(&port->avs);
    struct attachment *attachment = &port->attachment;
    int error = -(name ? attach(attachment, name, job) : attach_as_rank(attachment, job));
    if (error == -ECONNREFUSED)
        print_no_daemon(attachment->control.cause);
    else if (error)
        print_error("%s", attachment->control.cause);
    if (error || (error = start_threads(port))) {
        detach(attachment);
        free(port);
        return error;
    }
    lock_domain(domain)->port = port;
    target_listen(port);
    operation_collect(port);
    unlock_domain(domain);
    return 0;
}

void port_close(struct port *port) {
    struct domain *domain = lock_domain(port->domain);
    port->closing = true;
    struct operation *op = operation_own(port, operation_free);
    if (op) {
        op->request = (nf_request){.kind = NF_CLOSE};
        operation_start(port, op);
    }
    while (!list_empty(&port->pending)) progress_wait(port, NF_NEVER);
    domain->port = NULL;
    av_forget_contacts(port);
    unlock_domain(domain);
    control_hang_up(&port->attachment.control);
    /* The watcher calls nf_fail before it ends, which wakes any thread that is blocked in the client
     * library. */
    pthread_join(port->watcher, NULL);
    for (; lock_domain(domain), port->unlocked_users; sched_yield()) unlock_domain(domain);
    unlock_domain(domain);
    detach(&port->attachment);
    free(port);
}
