/* Answers `fabricctl why` in MPI's terms. fabric_core/waits.py defines the report. */
#include "provider.h"

#include <stdio.h>
#include <unistd.h>

enum {
    MAX_GROUPS = 128,
    MOST_QUEUED = 4096,
    WATCH = 200, /* milliseconds in which a waiting program polls */
};
static const double POLL_COST = 20e-6; /* more than an MPI library spends between two polls as it waits */

struct group {
    const char *kind; /* NULL for messages that no receive has taken */
    struct nf_info info;
    struct meaning meaning;
    int64_t order, since, size, count;
};

struct groups {
    struct group all[MAX_GROUPS];
    uint32_t count;
    int64_t omitted;
};

static void add(struct groups *groups, struct group one) {
    struct group *group = groups->all;
    while (group < groups->all + groups->count &&
           (group->kind != one.kind || group->info.peer != one.info.peer ||
            group->meaning.context != one.meaning.context || group->meaning.tag != one.meaning.tag))
        group++;
    if (group == groups->all + MAX_GROUPS) {
        groups->omitted++;
        return;
    }
    if (group == groups->all + groups->count) groups->all[groups->count++] = one;
    group->count++;
}

static void find_waits(struct endpoint *ep, struct groups *waits, bool peeking) {
    for (struct link *link = ep->pending.next; link != &ep->pending; link = link->next) {
        const nf_request *request = &operation_of(link)->request;
        const struct entry *envelope = &request->envelope;
        uint64_t flags = operation_of(link)->flags;
        if (flags & FI_MULTI_RECV || !(flags & (FI_SEND | FI_RECV))) continue;
        struct group wait = {.info = nf_inspect(ep->attachment.library, request),
                             .order = envelope->order,
                             .since = request->since};
        if (wait.info.state == NF_DONE) continue;
        wait.meaning = job_read_tag(&ep->job, operation_of(link)->entry.tag, (uint64_t)envelope->ignore);
        wait.kind = request->kind == NF_SEND || wait.meaning.acknowledgement ? "send" : "receive";
        wait.size = request->kind == NF_SEND ? request->capacity : 0;
        add(waits, wait);
    }
    const struct peek *peek = &ep->missed;
    if (peeking)
        add(waits,
            (struct group){"probe",
                           {.peer = peek->envelope.source},
                           job_read_tag(&ep->job, whole_tag(peek->envelope.context, peek->envelope.tag),
                                        (uint64_t)peek->ignore),
                           .order = -peek->since,
                           .since = peek->since});
}

static void find_queued(struct endpoint *ep, struct groups *queued) {
    struct nf_envelope *found = malloc(MOST_QUEUED * sizeof *found);
    int64_t count = found ? nf_unexpected(ep->attachment.library, found, MOST_QUEUED) : 0;
    for (int64_t i = 0; i < count && i < MOST_QUEUED; i++) {
        struct meaning meaning = job_read_tag(&ep->job, whole_tag(found[i].context, found[i].tag), 0);
        if (found[i].context & CONTEXT_TAGGED && !meaning.collective)
            add(queued, (struct group){.info.peer = found[i].source, .meaning = meaning});
    }
    free(found);
}

static struct packer *key(struct packer *out, const char *name) {
    pack_text(out, name);
    return out;
}

static void pack_envelope(struct packer *out, const struct group *group, const char *role) {
    pack_text(key(out, role), group->info.peer ? group->info.peer->address : NULL);
    if (group->meaning.tag < 0 || group->meaning.collective)
        pack_text(key(out, "tag"), NULL);
    else
        pack_integer(key(out, "tag"), group->meaning.tag);
    pack_integer(key(out, "context"), group->meaning.context);
    pack_text(key(out, "communicator"), group->meaning.communicator);
    pack_integer(key(out, "count"), group->count);
}

static void pack_wait(struct packer *out, const struct group *wait, bool blocked) {
    char label[64] = "";
    if (wait->meaning.collective)
        (void)snprintf(label, sizeof label, "a collective on %s", wait->meaning.communicator);
    pack_map(out, 14);
    pack_envelope(out, wait, "peer");
    pack_text(key(out, "kind"), wait->kind);
    pack_integer(key(out, "order"), wait->order);
    pack_real(key(out, "age"), (double)(monotonic() - wait->since) / 1e6);
    pack_integer(key(out, "size"), wait->size);
    pack_text(key(out, "label"), label);
    pack_bool(key(out, "blocked"), blocked);
    pack_bool(key(out, "absent"), wait->info.absent);
    pack_bool(key(out, "matched"), NF_TENTATIVE <= wait->info.state && wait->info.state <= NF_MOVING);
    pack_bool(key(out, "held_back"), wait->info.over_budget);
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
static void pack_job(struct endpoint *ep, struct packer *out) {
    char name[ADDRESS_SIZE + 1] = "";
    bool known =
        ep->job.made_up && ep->job.library == MPICH && ep->av && ep->av->count && ep->av->peers[0].address[0];
    if (known) (void)snprintf(name, sizeof name, "%s", strchr(ep->av->peers[0].address, '/') + 1);
    char *dot = strrchr(name, '.');
    if (dot) *dot = 0;
    pack_text(key(out, "job"), dot ? name : ep->job.name);
    pack_integer(key(out, "job_size"), ep->job.size);
}

void testify(struct attachment *attachment, struct packer *out) {
    struct endpoint *ep = container_of(attachment, struct endpoint, attachment);
    struct groups waits = {0}, queued = {0};
    enter(ep->domain);
    bool polling = is_polling(ep);
    bool peeking = polling && is_peeking(ep);
    nf_poll(attachment->library);
    find_waits(ep, &waits, peeking);
    find_queued(ep, &queued);
    pack_map(out, 7);
    pack_array(key(out, "waits"), waits.count);
    for (uint32_t i = 0; i < waits.count; i++) pack_wait(out, &waits.all[i], polling);
    pack_array(key(out, "queued"), queued.count);
    for (uint32_t i = 0; i < queued.count; i++) {
        pack_map(out, 5);
        pack_envelope(out, &queued.all[i], "source");
    }
    pack_integer(key(out, "omitted"), waits.omitted);
    pack_integer(key(out, "finished"), ep->finished);
    pack_real(key(out, "cpu"), work_done(ep));
    pack_job(ep, out);
    leave(ep->domain);
}
