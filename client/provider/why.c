/* Answers `fabricctl why` in MPI's terms. */
#include "why.h"
#include "activity.h"
#include "address.h"
#include "callers.h"
#include "control/report.h"
#include "port.h"

#include <stdio.h>
#include <unistd.h>

enum {
    WATCH_TIME = 200000,       /* microseconds within which a waiting program is sure to poll */
    WATCH_OTHERS_TIME = 20000, /* microseconds more for its other threads, once one has polled */
    MAX_PROCESS = 60 << 10     /* bytes; with MAX_REPORT, the longest message that a daemon accepts */
};
/* Seconds. A waiting MPI library spends less CPU time than this from one poll to the next. Intel MPI's
 * collectives spin on shared memory in between, for as long as the CPU takes: 27 microseconds on Zen 5. */
static const double POLL_COST = 20e-6, INTEL_POLL_COST = 100e-6;

static struct group described(struct group group, struct mpi_tag meaning) {
    group.context = meaning.context;
    group.tag = meaning.collective ? -1 : meaning.tag;
    (void)snprintf(group.communicator, sizeof group.communicator, "%s", meaning.communicator);
    if (meaning.collective)
        (void)snprintf(group.label, sizeof group.label, "a collective on %s", meaning.communicator);
    return group;
}

static struct group as_access(struct group group) {
    group.context = 1;
    group.tag = -1;
    (void)snprintf(group.label, sizeof group.label, "a one-sided operation");
    return group;
}

/* Reports the pending operations. If the program is polling, all of them are marked as blocking it, and
 * `fabricctl` narrows them down by the MPI call that the program is in. */
static void find_waits(struct port *port, struct report *report, bool polling) {
    for (struct link *link = port->pending.next; link != &port->pending; link = link->next) {
        const struct operation *op = operation_of(link);
        const nf_request *request = &op->request;
        if (!op->awaited) continue;
        struct mpi_tag meaning = job_read_tag(&port->job, op->entry.tag, (uint64_t)request->envelope.ignore);
        struct group wait = {.kind = !(op->flags & FI_RECV) || meaning.acknowledgement ? NF_SEND : NF_RECEIVE,
                             .info = nf_inspect(port->library, request),
                             .order = request->envelope.order,
                             .since = request->since,
                             .size = request->kind == NF_SEND ? request->capacity : 0,
                             .blocked = polling};
        if (wait.info.state == NF_DONE) continue;
        report_wait(report, op->flags & (FI_RMA | FI_ATOMIC) ? as_access(wait) : described(wait, meaning));
    }
    if (!polling || !is_peeking(port)) return;
    const struct missed_peek *peek = &port->missed;
    uint64_t tag = whole_tag(peek->envelope.context, peek->envelope.tag);
    struct group probe = {NF_PROBE,
                          {.peer = peek->envelope.source},
                          .order = -peek->since,
                          .since = peek->since,
                          .blocked = true};
    report_wait(report, described(probe, job_read_tag(&port->job, tag, (uint64_t)peek->ignore)));
}

/* Puts an unexpected message in MPI's terms. Returns whether it is one of the program's own messages. */
static bool translate(struct group *queued, void *job) {
    struct mpi_tag meaning = job_read_tag(job, whole_tag(queued->context, queued->tag), 0);
    bool tagged = queued->context & CONTEXT_TAGGED;
    *queued = described(*queued, meaning);
    return tagged && !meaning.collective;
}

void why_note_caller(struct port *port) {
    callers_note(port->why.asked);
    port->why.asked = 0;
}

/* Asks the program's polls to record their stacks, again every few milliseconds, for long enough to catch
 * each waiting thread. If no poll comes, the request stays open, and a later poll's stack serves the next
 * report. Returns whether the program is polling. */
static bool watch_polls(struct port *port, int64_t asked) {
    int64_t polls = port->polls, end = asked + WATCH_TIME;
    for (int64_t now = asked; now < end; now = monotonic()) {
        port->why.asked = asked;
        /* Forces a sample. Only samples check `why.asked`, which keeps that test out of ordinary polls. */
        port->history.next_sample = 0;
        unlock_domain(port->domain);
        usleep(now - asked < WATCH_OTHERS_TIME ? 1000 : 4000);
        lock_domain(port->domain);
        if (!port->why.asked) end = min(end, now + WATCH_OTHERS_TIME);
    }
    return port->polls != polls;
}

/* MPI libraries send their messages on the endpoint that they open first. */
static const struct av *first_av(const struct port *port) {
    return port->endpoints[0] ? port->endpoints[0]->av : NULL;
}

static struct unseen_peers find_unseen_peers(const struct port *port) {
    const struct av *av = first_av(port);
    const char *no_local = secure_getenv("MPIR_CVAR_NOLOCAL");
    return (struct unseen_peers){.shares_memory =
                                     port->job.library != OPEN_MPI && !(no_local && *no_local == '1'),
                                 .connected = av && port->job.size && av->count > (size_t)port->job.size};
}

/* The program's CPU time so far, less an estimate of what it has spent on polling. */
static double work_done(struct port *port) {
    double cpu = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID);
    double cost = port->job.intel ? INTEL_POLL_COST : POLL_COST;
    double work = cpu - port->why.cpu - (double)(port->polls - port->why.polls) * cost;
    port->why.cpu = cpu;
    port->why.polls = port->polls;
    return port->why.worked += work > 0 ? work : 0;
}

/* If each rank has made up its own name for the job, all of them report rank 0's. MPICH inserts rank 0's
 * address first. */
static void name_job(struct port *port, struct report *report) {
    char name[MAX_ADDRESS + 1] = "";
    const struct av *av = first_av(port);
    bool known =
        port->job.private_name && port->job.library == MPICH && av && av->count && av->peers[0].address;
    if (known) (void)snprintf(name, sizeof name, "%s", strchr(av->peers[0].address, '/') + 1);
    char *dot = strrchr(name, '.');
    if (dot) *dot = 0;
    (void)snprintf(report->job, sizeof report->job, "%.*s", (int)sizeof report->job - 1,
                   dot ? name : port->job.name);
    report->job_size = port->job.size;
}

void why_report(struct port *port) {
    struct {
        struct report report;
        uint8_t bytes[MAX_REPORT + MAX_PROCESS];
    } *room = calloc(1, sizeof *room);
    if (!room) return;
    struct report *report = &room->report;
    bool is_mpi = port->job.library != OTHER_LIBRARY;
    callers_prepare();
    int64_t asked = monotonic();
    lock_domain(port->domain);
    bool polling = watch_polls(port, asked);
    nf_poll(port->library);
    operation_collect(port);
    find_waits(port, report, polling);
    report_queued(report, port->library, translate, &port->job);
    report->finished = port->finished;
    report->cpu = work_done(port);
    name_job(port, report);
    report->more_fields = is_mpi;
    struct unseen_peers unseen = find_unseen_peers(port);
    unlock_domain(port->domain);
    struct packer out = {room->bytes, sizeof room->bytes, 0};
    pack_map(&out, 2);
    pack_text(pack_key(&out, "op"), "testify");
    report_pack(report, pack_key(&out, "testimony"));
    if (is_mpi) {
        struct packer without = *pack_key(&out, "process");
        callers_pack(&out, asked, unseen);
        if (out.size > out.capacity) {
            out = without;
            pack_text(&out, NULL);
        }
    }
    if (out.size <= out.capacity) control_send(&port->attachment.control, out.bytes, out.size);
    free(room);
}
