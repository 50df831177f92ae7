/* What `a` sees of a peer that is stopped and then killed, beside `b`, which stays well. */
#include "sides.h"

#include <signal.h>

static pid_t start_victim(struct fi_info *info, const char *socket, char name[ADDRESS]) {
    int ends[2];
    CHECK(!pipe(ends));
    pid_t victim = fork();
    if (!victim) {
        open_side(&b, info, socket);
        CHECK(write(ends[1], b.name, ADDRESS) == ADDRESS);
        sleep(100);
        _Exit(0);
    }
    CHECK(read(ends[0], name, ADDRESS) == ADDRESS);
    return victim;
}

/* Once it is sent the name of `a`, it starts a long read there, and stops itself. */
static pid_t start_reader(struct fi_info *info, const char *socket, int names) {
    pid_t reader = fork();
    if (reader) return reader;
    open_side(&b, info, socket);
    CHECK(read(names, a.name, ADDRESS) == ADDRESS);
    b.other = insert(&b, a.name);
    CHECK(!fi_read(b.ep, room, 1, NULL, b.other, 0, 1, NULL) && completion(b.sent).flags);
    CHECK(!fi_read(b.ep, room, sizeof room, NULL, b.other, 0, 1, NULL) && !raise(SIGSTOP));
    struct fi_cq_err_entry entry = {0};
    if (fi_cq_sread(b.sent, &entry, 1, NULL, PATIENCE) != 1)
        CHECK(fi_cq_readerr(b.sent, &entry, 0) == 1 && entry.err == FI_ENOKEY);
    close_side(&b);
    _Exit(0);
}

static void a_region_closes_though_its_reader_is_stopped(pid_t reader, int names) {
    struct fid_mr *region;
    char *memory = calloc(1, sizeof room);
    int status;
    CHECK(!fi_mr_reg(a.domain, memory, sizeof room, FI_REMOTE_READ, 0, 1, 0, &region, NULL));
    CHECK(write(names, a.name, ADDRESS) == ADDRESS && waitpid(reader, NULL, WUNTRACED) == reader);
    CHECK(stays_empty(a.received) && !fi_close(&region->fid));
    free(memory);
    CHECK(!kill(reader, SIGCONT) && waitpid(reader, &status, 0) == reader && !status);
}

/* The news that the last life left a message unreceived must not swallow a request to the next one. */
static void a_peer_that_has_opened_again_answers(struct fi_info *info, const char *socket) {
    struct fi_msg_tagged unwanted = {.addr = a.other, .context = &unwanted};
    CHECK(!fi_tsendmsg(a.ep, &unwanted, FI_DELIVERY_COMPLETE) && completion(a.sent).flags);
    memcpy(info->src_addr, b.name, ADDRESS);
    close_side(&b);
    open_side(&b, info, socket);
    CHECK(!fi_tinject(b.ep, "", 0, insert(&b, a.name), 9));
    CHECK(!fi_trecv(a.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 9, 0, NULL));
    for (struct fi_cq_tagged_entry entry; fi_cq_sread(a.received, &entry, 1, NULL, 0) != 1;) usleep(1000);
    CHECK(!fi_read(a.ep, room, 8, NULL, a.other, 0, 0, room));
    struct fi_cq_err_entry entry;
    while (!(entry = failure(a.sent)).op_context) continue;
    CHECK(entry.err == FI_ENOKEY);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    struct fi_info *info = info_for(FI_TAGGED | FI_RMA | FI_DIRECTED_RECV);
    char name[ADDRESS], contexts[4];
    pid_t victim = start_victim(info, argv[2], name);
    int names[2];
    CHECK(!pipe(names));
    pid_t reader = start_reader(info, argv[2], names[0]);
    open_both(info, argv);
    a_region_closes_though_its_reader_is_stopped(reader, names[1]);
    struct fi_msg_tagged empty = {.addr = insert(&a, name), .context = contexts};
    fi_addr_t lost = empty.addr;

    /* The receipt for an endpoint that has closed must not complete another's send. */
    struct fid_ep *hasty = open_endpoint(&a, info, name);
    CHECK(!fi_tsendmsg(hasty, &empty, FI_DELIVERY_COMPLETE) && !fi_close(&hasty->fid));
    while (!stays_empty(a.sent)) continue;
    CHECK(!fi_tsendmsg(a.ep, &empty, FI_DELIVERY_COMPLETE) && completion(a.sent).op_context == contexts);

    /* Nothing is delivered to a process that is stopped. */
    CHECK(!kill(victim, SIGSTOP) && waitpid(victim, NULL, WUNTRACED) == victim);
    CHECK(!fi_tsendmsg(a.ep, &empty, FI_TRANSMIT_COMPLETE) &&
          !fi_read(a.ep, room, 8, NULL, lost, 0, 0, contexts + 1));
    CHECK(!fi_tsend(a.ep, large, sizeof large, NULL, lost, 0, contexts + 2) &&
          !fi_tinject(a.ep, "", 0, lost, 0));
    CHECK(stays_empty(a.sent));

    /* Each operation has its own error, and what was injected has one with no context. */
    CHECK(!kill(victim, SIGKILL) && waitpid(victim, NULL, 0) == victim);
    unsigned seen = 0;
    while (seen != 15) {
        struct fi_cq_err_entry entry = failure(a.sent);
        CHECK(entry.err == FI_EHOSTUNREACH);
        seen |= 1U << (entry.op_context ? (char *)entry.op_context - contexts : 3);
    }
    CHECK(!fi_tsend(a.ep, "", 0, NULL, a.other, 0, contexts) && completion(a.sent).op_context == contexts);
    CHECK(!fi_tsend(a.ep, "", 0, NULL, lost, 0, contexts) && failure(a.sent).op_context == contexts);
    CHECK(fi_tinject(a.ep, "", 0, lost, 0) == -FI_EHOSTUNREACH);
    int error;
    do {
        CHECK(!fi_trecvmsg(a.ep, &empty, FI_PEEK));
    } while ((error = failure(a.received).err) == FI_ENOMSG);
    CHECK(error == FI_EHOSTUNREACH);
    a_peer_that_has_opened_again_answers(info, argv[2]);
    close_side(&a);
    close_side(&b);
    fi_freeinfo(info);
}
