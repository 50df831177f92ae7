/* Opens and ends an endpoint. */
#include "endpoint/internal.h"

#include <errno.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

static int64_t read_clock(struct session *s) {
    const int64_t *clock = container_of(s, nf_endpoint, session)->config.clock;
    return clock ? *clock : monotonic();
}

static int64_t read_process(int64_t pid, const struct iovec here[2], const struct iovec there[2]) {
    return process_vm_readv((pid_t)pid, here, 2, there, 2, 0);
}

static const struct driver DRIVER = {read_clock, read_process};

nf_endpoint *nf_open(const struct nf_config *config) {
    if (config->arena_size < COMPLETION_RING + RING_SIZE ||
        ((struct arena_header *)config->arena)->magic != ARENA_MAGIC) {
        errno = EPROTO;
        return NULL;
    }
    nf_endpoint *ep = malloc(sizeof *ep);
    if (!ep) return NULL;
    *ep = (nf_endpoint){
        .config = *config, .leader_doorbell = -1, .alarm = NF_NEVER, .background_has_links = true};
    ep->spinner.least = ep->spinner.limit = config->spin;
    int error = session_init(&ep->session, config, &DRIVER, getpid()) ? 0 : ENOMEM;
    if (!error && !config->clock && (ep->leader_doorbell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) < 0)
        error = errno;
    if (!error && !config->clock) {
        /* The thread must take no signal, or Ctrl-C would not interrupt the program's own wait. */
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        ep->running = true;
        if ((error = pthread_create(&ep->thread, NULL, background_main, ep))) ep->running = false;
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    if (!error) return ep;
    nf_destroy(ep);
    errno = error;
    return NULL;
}

void nf_fail(nf_endpoint *ep) {
    struct session *s = enter(ep);
    session_catch_up(s);
    session_fail(s, NULL);
    leave(ep);
}

void nf_stop(nf_endpoint *ep) {
    session_fail(enter(ep), NULL);
    bool running = ep->running;
    ep->running = false;
    wake_background(ep);
    leave(ep);
    if (running) pthread_join(ep->thread, NULL);
    enter(ep);
    dismiss_leader(ep);
    close(ep->leader_doorbell);
    sockets_free(&ep->session.sockets);
    ep->leader_doorbell = ep->config.own = ep->config.daemon = ep->config.thread = -1;
    leave(ep);
}

void nf_destroy(nf_endpoint *ep) {
    nf_stop(ep);
    session_free(&ep->session);
    free(ep);
}
