#include "control/control.h"
#include "base/sockets.h"
#include "base/spin.h"

#include <endian.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { LEAST_ROOM = 4 << 10 /* so that an open endpoint's replies need no memory */ };

static struct link connections = {&connections, &connections};
static pthread_mutex_t forking = PTHREAD_MUTEX_INITIALIZER;

static void hold_forks(void) { pthread_mutex_lock(&forking); }
static void allow_forks(void) { pthread_mutex_unlock(&forking); }

static void forget(struct control *control) {
    close_if_open(&control->socket);
    list_remove(&control->open);
}

static void forget_all(void) {
    while (!list_empty(&connections)) forget(container_of(connections.next, struct control, open));
    allow_forks();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(hold_forks, allow_forks, forget_all);
}

void control_init(struct control *control, int64_t patience, bool (*interrupted)(void)) {
    *control = (struct control){.patience = patience, .interrupted = interrupted, .socket = -1};
    list_init(&control->open);
}

int control_fail(struct control *control, int error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it errs when it checks several files at once
    (void)vsnprintf(control->cause, sizeof control->cause, format, arguments);
    va_end(arguments);
    return error;
}

int control_lacks_fds(struct control *control) {
    return control_fail(control, EMFILE, "this process has no file descriptors left; raise `ulimit -n`");
}

static const char *explain(int error) {
    if (error == EAGAIN) return "it does not answer";
    return error == ECONNRESET ? "it has stopped" : strerror(error); // NOLINT(*-mt-unsafe)
}

static bool gives_up(const struct control *control) { return control->interrupted && control->interrupted(); }

/* Connecting. */

static int dial(int socket, const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path) return ENAMETOOLONG;
    memcpy(address.sun_path, path, strlen(path));
    return connect(socket, (struct sockaddr *)&address, sizeof address) ? errno : 0;
}

/* Anyone can make a socket under /tmp, so check who owns it. If the daemon's backlog is full, the owner of
 * the file counts. */
static bool serves_this_user(int probe, const char *path) {
    struct ucred peer = {.uid = (uid_t)-1};
    struct stat file;
    int error = dial(probe, path);
    if (!error) getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    if (error == EAGAIN && !lstat(path, &file) && S_ISSOCK(file.st_mode) && file.st_uid == geteuid())
        return true;
    return peer.uid == 0 || peer.uid == geteuid();
}

const char *control_named_socket(void) {
    const char *named = secure_getenv("FABRIC_SOCKET"), *private = secure_getenv("FABRIC_PRIVATE_SOCKET");
    if (!named || !private || strcmp(named, private) != 0) return named ? named : "";
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    bool here = probe < 0 || serves_this_user(probe, named);
    close_if_open(&probe);
    return here ? named : "";
}

int control_find(struct control *control) {
    const char *named = control_named_socket(), *runtime = secure_getenv("XDG_RUNTIME_DIR");
    char own[sizeof(struct sockaddr_un){0}.sun_path];
    if (!*named) {
        if (!runtime || !*runtime ||
            snprintf(own, sizeof own, "%s/fabricd/fabricd.sock", runtime) >= (int)sizeof own)
            (void)snprintf(own, sizeof own, "/tmp/fabricd-%u/fabricd.sock", geteuid());
        int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (probe < 0 && errno == EMFILE) return control_lacks_fds(control);
        named = serves_this_user(probe, own) ? own : "/run/fabricd/fabricd.sock";
        close(probe);
    }
    (void)snprintf(control->path, sizeof control->path, "%s", named);
    return 0;
}

int control_connect(struct control *control, const char *path) {
    if (path != control->path) (void)snprintf(control->path, sizeof control->path, "%s", path);
    hold_forks();
    control->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int error = control->socket < 0 ? errno : EINTR;
    list_insert(&connections, &control->open);
    allow_forks();
    if (error == EMFILE) return control_lacks_fds(control);
    /* Only a connect that blocks waits for room in a full backlog. */
    for (int64_t deadline = monotonic() + control->patience; error == EINTR;) {
        int64_t left = deadline - monotonic();
        struct timeval limit = {left / 1000000, left % 1000000};
        setsockopt(control->socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
        error = left > 0 ? dial(control->socket, path) : EAGAIN;
        if (error == EINTR && gives_up(control)) return EINTR;
    }
    if (!error) return 0;
    return control_fail(control, ECONNREFUSED,
                        "no daemon answers at %s: %s. Start `fabricd`, or name its socket in $FABRIC_SOCKET",
                        path, explain(error));
}

/* Messages: each is its length, and then a map. */

/* Call this after a call on the socket has failed. Returns 0 once that call is worth another try, or else an
 * errno. */
static int await(const struct control *control, short event, int64_t deadline) {
    if (errno != EAGAIN) return errno;
    int64_t left = deadline - monotonic();
    if (left <= 0) return EAGAIN;
    struct timespec span = {left / 1000000, left % 1000000 * 1000};
    int ready = ppoll(&(struct pollfd){.fd = control->socket, .events = event}, 1, &span, NULL);
    return ready < 0 && gives_up(control) ? EINTR : 0;
}

static int send_all(const struct control *control, const char *bytes, size_t size, int64_t deadline) {
    int error = 0;
    for (size_t done = 0; done < size && !error;) {
        ssize_t sent = send(control->socket, bytes + done, size - done, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0) error = await(control, POLLOUT, deadline);
        if (sent > 0) done += (size_t)sent;
    }
    return error;
}

int control_send(struct control *control, const void *message, size_t size) {
    int64_t deadline = monotonic() + control->patience;
    uint32_t length = htole32((uint32_t)size);
    int error = send_all(control, (const char *)&length, sizeof length, deadline);
    if (!error) error = send_all(control, message, size, deadline);
    if (error) shutdown(control->socket, SHUT_WR); /* no message may follow half of one */
    return error == EINTR ? EINTR : 0;
}

static int receive_all(struct control *control, void *bytes, size_t size, int64_t deadline) {
    _Alignas(struct cmsghdr) char rights[CMSG_SPACE(sizeof control->fds)];
    int error = 0;
    for (struct iovec rest = {bytes, size}; rest.iov_len && !error;) {
        struct msghdr header = {.msg_iov = &rest, .msg_iovlen = 1, .msg_control = rights};
        header.msg_controllen = CMSG_LEN((size_t)(MOST_FDS - control->fd_count) * sizeof(int));
        ssize_t got = recvmsg(control->socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
        if (got <= 0) {
            error = got ? await(control, POLLIN, deadline) : ECONNRESET;
            continue;
        }
        struct cmsghdr *passed = CMSG_FIRSTHDR(&header);
        if (passed && passed->cmsg_type == SCM_RIGHTS) {
            memcpy(control->fds + control->fd_count, CMSG_DATA(passed), passed->cmsg_len - CMSG_LEN(0));
            control->fd_count += (int)((passed->cmsg_len - CMSG_LEN(0)) / sizeof(int));
        }
        rest = (struct iovec){(char *)rest.iov_base + got, rest.iov_len - (size_t)got};
    }
    return error;
}

static int make_room(struct control *control, size_t size) {
    if (size > MAX_CONTROL_MESSAGE) return EMSGSIZE;
    if (size < control->room) return 0;
    free(control->buffer);
    control->buffer = malloc(size + LEAST_ROOM);
    control->room = control->buffer ? size + LEAST_ROOM : 0;
    return control->buffer ? 0 : ENOMEM;
}

int control_receive(struct control *control) {
    int64_t deadline = monotonic() + control->patience;
    uint32_t length = 0;
    control->message = (struct packed){0};
    int error = receive_all(control, &length, sizeof length, deadline);
    length = le32toh(length);
    if (!error) error = make_room(control, length);
    if (!error) error = receive_all(control, control->buffer, length, deadline);
    if (!error) control->message = (struct packed){control->buffer, control->buffer + length};
    if (!error || error == EINTR) return error;
    return control_fail(control, EIO, "the daemon at %s is unavailable: %s. See its log", control->path,
                        explain(error));
}

int control_take_fd(struct control *control) {
    if (!control->fd_count) return -1;
    int fd = control->fds[0];
    memmove(control->fds, control->fds + 1, (size_t)--control->fd_count * sizeof fd);
    return fd;
}

/* Ending. */

void control_hang_up(struct control *control) { shutdown(control->socket, SHUT_RDWR); }

void control_close(struct control *control) {
    hold_forks();
    forget(control);
    allow_forks();
    while (control->fd_count) close(control_take_fd(control));
}

void control_free(struct control *control) { free(control->buffer); }
