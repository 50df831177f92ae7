#include "control/report.h"
#include "base/spin.h"

static const char *const KINDS[NF_COLLECTIVE + 1] = {
    [NF_SEND] = "send",   [NF_RECEIVE] = "receive", [NF_PROBE] = "probe",
    [NF_CLAIM] = "probe", [NF_WATCH] = "lost",      [NF_FLUSH] = "flush",
};

static bool is_like(const struct group *one, const struct group *other) {
    return one->tag == other->tag && one->info.peer == other->info.peer && one->context == other->context &&
           one->kind == other->kind;
}

static void add(struct groups *groups, const struct group *one) {
    uint32_t i = 0;
    while (i < groups->count && !is_like(&groups->all[i], one)) i++;
    if (i == MAX_GROUPS) {
        groups->omitted++;
        return;
    }
    if (i == groups->count) groups->all[groups->count++] = *one;
    groups->all[i].count++;
}

void report_wait(struct report *report, struct group wait) {
    if (wait.kind > NF_CLAIM) wait.tag = -1;
    if (KINDS[wait.kind]) add(&report->waits, &wait);
}

void report_queued(struct report *report, nf_endpoint *ep, bool (*translate)(struct group *, void *),
                   void *argument) {
    int64_t room = nf_unexpected(ep, NULL, 0);
    struct nf_envelope *found = room ? malloc((size_t)room * sizeof *found) : NULL;
    int64_t count = found ? min(room, nf_unexpected(ep, found, room)) : 0;
    for (int64_t i = 0; i < count; i++) {
        struct group one = {.info.peer = found[i].source, .context = found[i].context, .tag = found[i].tag};
        if (!translate || translate(&one, argument)) add(&report->queued, &one);
    }
    free(found);
}

static void pack_envelope(struct packer *out, const struct group *group, const char *role) {
    pack_text(pack_key(out, role), group->info.peer ? group->info.peer->address : NULL);
    if (group->tag < 0)
        pack_text(pack_key(out, "tag"), NULL);
    else
        pack_integer(pack_key(out, "tag"), group->tag);
    pack_integer(pack_key(out, "context"), group->context);
    pack_text(pack_key(out, "communicator"), group->communicator);
    pack_integer(pack_key(out, "count"), group->count);
}

static void pack_wait(struct packer *out, const struct group *wait) {
    pack_map(out, 14);
    pack_envelope(out, wait, "peer");
    pack_text(pack_key(out, "kind"), KINDS[wait->kind]);
    pack_integer(pack_key(out, "order"), wait->order);
    pack_real(pack_key(out, "age"), (double)(monotonic() - wait->since) / 1e6);
    pack_integer(pack_key(out, "size"), wait->size);
    pack_text(pack_key(out, "label"), wait->label);
    pack_bool(pack_key(out, "blocked"), wait->blocked);
    pack_bool(pack_key(out, "absent"), wait->info.absent);
    pack_bool(pack_key(out, "matched"), NF_TENTATIVE <= wait->info.state && wait->info.state <= NF_MOVING);
    pack_bool(pack_key(out, "held_back"), wait->info.over_budget);
}

void report_pack(const struct report *report, struct packer *out) {
    pack_map(out, 7 + report->more_fields);
    pack_array(pack_key(out, "waits"), report->waits.count);
    for (uint32_t i = 0; i < report->waits.count; i++) pack_wait(out, &report->waits.all[i]);
    pack_array(pack_key(out, "queued"), report->queued.count);
    for (uint32_t i = 0; i < report->queued.count; i++) {
        pack_map(out, 5);
        pack_envelope(out, &report->queued.all[i], "source");
    }
    pack_integer(pack_key(out, "omitted"), report->waits.omitted);
    pack_integer(pack_key(out, "finished"), report->finished);
    pack_real(pack_key(out, "cpu"), report->cpu);
    pack_text(pack_key(out, "job"), report->job);
    pack_integer(pack_key(out, "job_size"), report->job_size);
}
