/* Answers `fabricctl why` in MPI's terms. */
#include "provider.h"
#include "report.h"

#include <stdio.h>
#include <unistd.h>

enum { WATCH = 200 };                  /* milliseconds in which a waiting program polls */
static const double POLL_COST = 20e-6; /* more than an MPI library spends between two polls as it waits */

static struct group described(struct group group, struct meaning meaning) {
    group.context = meaning.context;
    group.tag = meaning.collective ? -1 : meaning.tag;
    (void)snprintf(group.communicator, sizeof group.communicator, "%s", meaning.communicator);
    if (meaning.collective)
        (void)snprintf(group.label, sizeof group.label, "a collective on %s", meaning.communicator);
    return group;
}

static void find_waits(struct endpoint *ep, struct report *report, bool polling) {
    for (struct link *link = ep->pending.next; link != &ep->pending; link = link->next) {
        const struct operation *op = operation_of(link);
        const nf_request *request = &op->request;
        if (op->flags & FI_MULTI_RECV || !(op->flags & (FI_SEND | FI_RECV))) continue;
        struct meaning meaning = job_read_tag(&ep->job, op->entry.tag, (uint64_t)request->envelope.ignore);
        struct group wait = {.kind =
                                 request->kind == NF_SEND || meaning.acknowledgement ? NF_SEND : NF_RECEIVE,
                             .info = nf_inspect(ep->attachment.library, request),
                             .order = request->envelope.order,
                             .since = request->since,
                             .size = request->kind == NF_SEND ? request->capacity : 0,
                             .blocked = polling};
        if (wait.info.state != NF_DONE) report_wait(report, described(wait, meaning));
    }
    if (!polling || !is_peeking(ep)) return;
    const struct peek *peek = &ep->missed;
    uint64_t tag = whole_tag(peek->envelope.context, peek->envelope.tag);
    struct group probe = {NF_PROBE,
                          {.peer = peek->envelope.source},
                          .order = -peek->since,
                          .since = peek->since,
                          .blocked = true};
    report_wait(report, described(probe, job_read_tag(&ep->job, tag, (uint64_t)peek->ignore)));
}

static bool translate(struct group *queued, void *job) {
    struct meaning meaning = job_read_tag(job, whole_tag(queued->context, queued->tag), 0);
    bool tagged = queued->context & CONTEXT_TAGGED;
    *queued = described(*queued, meaning);
    return tagged && !meaning.collective;
}

/* Which of its operations a program waits for is the MPI library's secret. If it polls, it waits for them
 * all. */
static bool is_polling(struct endpoint *ep) {
    int64_t polls = ep->polls;
    for (int waited = 0;
         waited < WATCH && ep->polls == polls && (ep->awaited || ep->missed.finished == ep->finished);
         waited++) {
        leave(ep->domain);
        usleep(1000);
        enter(ep->domain);
    }
    return ep->polls != polls;
}

/* The program's processor time, less what it has spent on polling. */
static double work_done(struct endpoint *ep) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    double cpu = (double)used.tv_sec + (double)used.tv_nsec / 1e9;
    double work = cpu - ep->testified.cpu - (double)(ep->polls - ep->testified.polls) * POLL_COST;
    ep->testified.cpu = cpu;
    ep->testified.polls = ep->polls;
    return ep->testified.worked += work > 0 ? work : 0;
}

/* If each rank has made up a name for the job, rank 0's serves. MPICH inserts that address first. */
static void name_job(struct endpoint *ep, struct report *report) {
    char name[MAX_ADDRESS + 1] = "";
    bool known =
        ep->job.made_up && ep->job.library == MPICH && ep->av && ep->av->count && ep->av->peers[0].address[0];
    if (known) (void)snprintf(name, sizeof name, "%s", strchr(ep->av->peers[0].address, '/') + 1);
    char *dot = strrchr(name, '.');
    if (dot) *dot = 0;
    (void)snprintf(report->job, sizeof report->job, "%s", dot ? name : ep->job.name);
    report->job_size = ep->job.size;
}

void testify(struct endpoint *ep) {
    struct {
        struct report report;
        uint8_t bytes[MAX_REPORT];
    } *room = calloc(1, sizeof *room);
    if (!room) return;
    struct report *report = &room->report;
    enter(ep->domain);
    bool polling = is_polling(ep);
    nf_poll(ep->attachment.library);
    find_waits(ep, report, polling);
    report_queued(report, ep->attachment.library, translate, &ep->job);
    report->finished = ep->finished;
    report->cpu = work_done(ep);
    name_job(ep, report);
    leave(ep->domain);
    struct packer out = {room->bytes, sizeof room->bytes, 0};
    pack_map(&out, 2);
    pack_text(pack_key(&out, "op"), "testify");
    report_pack(report, pack_key(&out, "testimony"));
    if (out.size <= out.capacity) control_send(&ep->attachment.control, out.bytes, out.size);
    free(room);
}
