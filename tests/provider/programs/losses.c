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

int main(int argc, char **argv) {
    CHECK(argc == 3);
    struct fi_info *info = info_for(FI_TAGGED | FI_RMA | FI_DIRECTED_RECV);
    char name[ADDRESS], contexts[4];
    pid_t victim = start_victim(info, argv[2], name);
    open_both(info, argv);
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
    close_side(&a);
    close_side(&b);
    fi_freeinfo(info);
}
