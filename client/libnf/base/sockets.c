/* libc's wrappers of the calls that move bytes are cancellation points, so they are made by number. */
#include "base/sockets.h"

#include <errno.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

static int forks;

static void count_fork(void) { forks++; }
__attribute__((constructor)) static void count_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

/* A child that wrote to its parent's link would use the parent's next nonce. */
static bool is_inherited(const struct sockets *sockets) { return sockets->forks != forks; }

static bool add(int poller, int fd, uint32_t events, void *owner) {
    return !epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {owner}});
}

void sockets_init(struct sockets *sockets, int lender) {
    *sockets = (struct sockets){.lender = lender, .poller = -1, .timer = -1, .doorbell = -1, .forks = forks};
}

void sockets_free(struct sockets *sockets) {
    close_if_open(&sockets->poller);
    close_if_open(&sockets->timer);
    close_if_open(&sockets->doorbell);
    sockets->lender = -1;
}

int sockets_doorbell(struct sockets *sockets, int doorbell) {
    if (sockets->lender < 0) return doorbell;
    if (sockets->doorbell >= 0 || (sockets->doorbell = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return sockets->doorbell;
    if (!add(sockets->doorbell, doorbell, EPOLLIN, NULL) ||
        (sockets->poller >= 0 && !add(sockets->doorbell, sockets->poller, EPOLLIN, NULL)))
        close_if_open(&sockets->doorbell);
    return sockets->doorbell;
}

static bool prepare(struct sockets *sockets) {
    if (sockets->poller >= 0) return true;
    if (sockets->timer < 0) sockets->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    if (sockets->timer < 0 || (sockets->poller = epoll_create1(EPOLL_CLOEXEC)) < 0) return false;
    if (sockets->doorbell >= 0 && !add(sockets->doorbell, sockets->poller, EPOLLIN, NULL))
        close_if_open(&sockets->poller);
    return sockets->poller >= 0;
}

/* The last quarter of the process's descriptors is left to the program. The kernel gives out the lowest free
 * number, so a new descriptor tells how many are in use. */
static bool can_spare(int fd) {
    struct rlimit limit;
    return fd >= 0 && !getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)fd < limit.rlim_cur / 4 * 3;
}

bool sockets_borrow(struct sockets *sockets, struct loan *loan) {
    int fds[1 + MAX_PAIR_LINKS];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fds)];
    struct msghdr message = {.msg_iov = &(struct iovec){loan->terms, sizeof loan->terms},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    long size = is_inherited(sockets)
                    ? -1
                    : syscall(SYS_recvmsg, sockets->lender, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    struct cmsghdr *rights = size > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    size_t length = rights && rights->cmsg_type == SCM_RIGHTS ? rights->cmsg_len - CMSG_LEN(0) : 0;
    memset(fds, -1, sizeof fds);
    if (length) memcpy(fds, CMSG_DATA(rights), length < sizeof fds ? length : sizeof fds);
    loan->logs = fds[0];
    memcpy(loan->sockets, fds + 1, sizeof loan->sockets);
    loan->count = size > 0 ? (int)((size_t)size / sizeof *loan->terms) : 0;
    if (loan->count && can_spare(loan->sockets[loan->count - 1]) && prepare(sockets)) return true;
    loan_end(loan);
    return false;
}

void *log_map(const struct loan *loan, int64_t offset, int64_t size) {
    if (lseek(loan->logs, 0, SEEK_END) - size < offset) return NULL;
    void *log = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, loan->logs, offset);
    return log == MAP_FAILED ? NULL : log;
}

void log_unmap(const struct sockets *sockets, void *log, int64_t size) {
    if (sockets && !is_inherited(sockets)) madvise(log, (size_t)size, MADV_REMOVE);
    munmap(log, (size_t)size);
}

void loan_end(struct loan *loan) {
    explicit_bzero(loan->terms, sizeof loan->terms);
    close_if_open(&loan->logs);
    for (int i = 0; i < MAX_PAIR_LINKS; i++) close_if_open(&loan->sockets[i]);
}

bool socket_watch(struct sockets *sockets, int socket, void *owner) {
    return !is_inherited(sockets) && add(sockets->poller, socket, EPOLLIN | EPOLLOUT | EPOLLET, owner);
}

void socket_unwatch(struct sockets *sockets, int socket) {
    if (!is_inherited(sockets)) epoll_ctl(sockets->poller, EPOLL_CTL_DEL, socket, NULL);
}

void socket_close(struct sockets *sockets, int socket) {
    socket_unwatch(sockets, socket); /* the daemon's duplicate would keep it in the set */
    close_if_open(&socket);
}

static int64_t transfer(const struct sockets *sockets, long one, long many, int socket, struct iovec *parts,
                        int count) {
    enum { FLAGS = MSG_DONTWAIT | MSG_NOSIGNAL };
    if (is_inherited(sockets)) return -1;
    int before = errno; /* a program may poll between a failed call of its own and its look at errno */
    long size = count == 1 ? syscall(one, socket, parts->iov_base, parts->iov_len, FLAGS, NULL, NULL)
                           : syscall(many, socket,
                                     &(struct msghdr){.msg_iov = parts, .msg_iovlen = (size_t)count}, FLAGS);
    if (size <= 0) size = size && errno == EAGAIN ? 0 : -1;
    errno = before;
    return size;
}

int64_t socket_write(const struct sockets *sockets, int socket, struct iovec *parts, int count) {
    return transfer(sockets, SYS_sendto, SYS_sendmsg, socket, parts, count);
}

int64_t socket_read(const struct sockets *sockets, int socket, struct iovec *parts, int count) {
    return transfer(sockets, SYS_recvfrom, SYS_recvmsg, socket, parts, count);
}

int64_t socket_round_trip(int socket) {
    struct tcp_info info = {.tcpi_min_rtt = UINT32_MAX};
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_min_rtt;
}

int sockets_poll(const struct sockets *sockets, struct socket_event *events) {
    struct epoll_event found[MAX_EVENTS];
    if (is_inherited(sockets)) return 0;
    long count = syscall(SYS_epoll_pwait, sockets->poller, found, MAX_EVENTS, 0, NULL, 0);
    for (long i = 0; i < count; i++)
        events[i] = (struct socket_event){found[i].data.ptr, found[i].events & ~(uint32_t)EPOLLOUT,
                                          found[i].events & EPOLLOUT};
    return count < 0 ? 0 : (int)count;
}

void sockets_set_timer(const struct sockets *sockets, int64_t time) {
    timerfd_settime(sockets->timer, 0, &(struct itimerspec){.it_value.tv_nsec = time * 1000}, NULL);
}
