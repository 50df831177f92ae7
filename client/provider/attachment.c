#include "attachment.h"

#include <endian.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    RING_VERSION = 1,
    PATIENCE = 60,           /* seconds for the daemon's answer, when a node's ranks all start at once */
    MAX_REPLY = 4 << 10,     /* of those that an endpoint gets */
    MAX_REQUEST = 256 << 10, /* the daemon's limit */
    DESCRIPTORS = 5,         /* the arena, the doorbells and perhaps the pool of direct rings */
};

static const char START_ONE[] = "Start `fabricd`, name its socket in $FABRIC_SOCKET, or use `fabricctl exec`";

/* A forked child's copy of a socket would keep the endpoint alive after its parent. */

static struct link attached = {&attached, &attached};
static pthread_mutex_t forking = PTHREAD_MUTEX_INITIALIZER;

static void hold_forks(void) { pthread_mutex_lock(&forking); }
static void allow_forks(void) { pthread_mutex_unlock(&forking); }

static void forget(struct attachment *attachment) {
    close(attachment->socket);
    attachment->socket = -1;
    list_remove(&attachment->open);
}

static void forget_all(void) {
    while (!list_empty(&attached)) forget(container_of(attached.next, struct attachment, open));
    allow_forks();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(hold_forks, allow_forks, forget_all);
}

/* The control socket. */

__attribute__((format(printf, 3, 4))) static int fail(struct attachment *attachment, int error,
                                                      const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it errs when it checks several files at once
    (void)vsnprintf(attachment->cause, sizeof attachment->cause, format, arguments);
    va_end(arguments);
    attachment->failed = true;
    return error;
}

static const char *explain(int error) {
    if (error == EAGAIN) return "it does not answer";
    return error ? strerror(error) : "it has stopped"; // NOLINT(*-mt-unsafe)
}

/* False with errno set, and then the socket may be dialled again. */
static bool dial(struct attachment *attachment, const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(attachment->path, sizeof attachment->path, "%s", path);
    memcpy(address.sun_path, attachment->path, sizeof address.sun_path);
    hold_forks();
    forget(attachment);
    attachment->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    list_insert(&attached, &attachment->open);
    allow_forks();
    if (attachment->socket < 0) return false;
    struct timeval limit = {.tv_sec = PATIENCE};
    setsockopt(attachment->socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    setsockopt(attachment->socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    errno = ENAMETOOLONG;
    if (strlen(path) >= sizeof address.sun_path) return false;
    while (connect(attachment->socket, (struct sockaddr *)&address, sizeof address))
        if (errno != EINTR) return false;
    return true;
}

/* $FABRIC_SOCKET, else the user's own daemon if it runs, else the system's. */
static bool find_daemon(struct attachment *attachment) {
    const char *named = secure_getenv("FABRIC_SOCKET"), *runtime = secure_getenv("XDG_RUNTIME_DIR");
    if (named && *named) return dial(attachment, named);
    char own[2 * sizeof attachment->path];
    if (!runtime || !*runtime ||
        snprintf(own, sizeof own, "%s/fabricd/fabricd.sock", runtime) >= (int)sizeof attachment->path)
        (void)snprintf(own, sizeof own, "/tmp/fabricd-%u/fabricd.sock", geteuid());
    struct ucred peer; /* anyone can make a socket under /tmp */
    socklen_t size = sizeof peer;
    if (dial(attachment, own) && !getsockopt(attachment->socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) &&
        (peer.uid == 0 || peer.uid == geteuid()))
        return true;
    return dial(attachment, "/run/fabricd/fabricd.sock");
}

/* A message is its length, and then a map. If it cannot be sent, the next read tells why. */
static struct packer begin_message(uint8_t *bytes, size_t capacity) {
    return (struct packer){bytes, capacity, 4};
}

static void send_message(struct attachment *attachment, struct packer *message) {
    if (message->size > message->capacity) return;
    uint32_t length = htole32((uint32_t)message->size - 4);
    memcpy(message->bytes, &length, 4);
    for (size_t done = 0; done < message->size;) {
        ssize_t sent = send(attachment->socket, message->bytes + done, message->size - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return;
        done += sent < 0 ? 0 : (size_t)sent;
    }
}

/* False with errno set, to 0 at the end. Descriptors that come with the bytes go to `fds`, if it is given. */
static bool read_exactly(int socket, void *buffer, size_t size, int *fds) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(DESCRIPTORS * sizeof(int))];
    for (struct iovec rest = {buffer, size}; rest.iov_len;) {
        struct msghdr header = {.msg_iov = &rest,
                                .msg_iovlen = 1,
                                .msg_control = control,
                                .msg_controllen = fds ? sizeof control : 0};
        errno = 0;
        ssize_t got = recvmsg(socket, &header, MSG_CMSG_CLOEXEC);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return false;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
        if (fds && rights && rights->cmsg_type == SCM_RIGHTS)
            memcpy(fds, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
        rest = (struct iovec){(char *)rest.iov_base + got, rest.iov_len - (size_t)got};
    }
    return true;
}

/* Missing if there is none, with the cause recorded. */
static struct packed read_message(struct attachment *attachment, uint8_t bytes[MAX_REPLY], int *fds) {
    uint32_t length = 0;
    if (read_exactly(attachment->socket, &length, sizeof length, fds)) {
        length = le32toh(length);
        errno = EMSGSIZE;
        if (length <= MAX_REPLY && read_exactly(attachment->socket, bytes, length, fds))
            return (struct packed){bytes, bytes + length};
    }
    fail(attachment, EIO, "the daemon at %s is unavailable: %s. See its log, and start it again",
         attachment->path, explain(errno == ECONNRESET ? 0 : errno));
    return (struct packed){0};
}

static void answer(struct attachment *attachment) {
    uint8_t *bytes = malloc(MAX_REQUEST);
    if (!bytes) return;
    struct packer message = begin_message(bytes, MAX_REQUEST);
    pack_map(&message, 2);
    pack_text(&message, "op");
    pack_text(&message, "testify");
    pack_text(&message, "testimony");
    attachment->testify(attachment, &message);
    send_message(attachment, &message);
    free(bytes);
}

static void *watch(void *argument) {
    struct attachment *attachment = argument;
    uint8_t bytes[MAX_REPLY];
    char text[MAX_CAUSE / 2];
    for (struct packed message; (message = read_message(attachment, bytes, NULL)).at;) {
        if (unpack_text(unpack_field(message, "fatal"), text, sizeof text)) {
            fail(attachment, EIO, "the daemon at %s closed this endpoint: %s", attachment->path, text);
            break;
        }
        if (unpack_text(unpack_field(message, "question"), text, sizeof text) && !strcmp(text, "why"))
            answer(attachment);
    }
    nf_fail(attachment->library);
    return NULL;
}

/* The thread must take no signal: they are the program's. */
static int start_watching(struct attachment *attachment) {
    struct timeval never = {0};
    setsockopt(attachment->socket, SOL_SOCKET, SO_RCVTIMEO, &never, sizeof never);
    setsockopt(attachment->socket, SOL_SOCKET, SO_SNDTIMEO, &never, sizeof never);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&attachment->watcher, NULL, watch, attachment);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    attachment->watching = !error;
    return error ? fail(attachment, error, "cannot start a thread: %s. Raise `ulimit -u`", explain(error))
                 : 0;
}

/* Opening. */

static int take_refusal(struct attachment *attachment, struct packed reply) {
    char kind[32] = "", text[MAX_CAUSE / 2] = "its answer makes no sense";
    unpack_text(unpack_field(reply, "error"), kind, sizeof kind);
    unpack_text(unpack_field(reply, "message"), text, sizeof text);
    return fail(attachment, strcmp(kind, "NameInUse") ? EIO : EADDRINUSE, "the daemon at %s refused: %s",
                attachment->path, text);
}

/* NULL with errno set. */
static void *map_whole(int fd, size_t *size) {
    struct stat file;
    if (fstat(fd, &file)) return NULL;
    void *memory = mmap(NULL, *size = (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

static int take_welcome(struct attachment *attachment, struct packed reply, const char *name, int arena,
                        int pool) {
    struct packed welcome = unpack_field(reply, "ok");
    struct nf_config config = {.own = attachment->bells[0],
                               .daemon = attachment->bells[1],
                               .thread = attachment->bells[2],
                               .connect_timeout = INT64_C(1000000) * PATIENCE,
                               .notify = -1};
    char node[MAX_NAME + 1];
    if (!unpack_text(unpack_field(welcome, "node"), node, sizeof node) ||
        !unpack_integer(unpack_field(welcome, "eager_limit"), &config.eager_limit) ||
        !unpack_integer(unpack_field(welcome, "spin_us"), &config.spin))
        return take_refusal(attachment, reply);
    (void)snprintf(attachment->address, sizeof attachment->address, "%s/%s", node, name);
    bool direct = unpack_integer(unpack_field(welcome, "direct_after"), &config.direct_after);
    if (config.thread < 0 || (direct && pool < 0))
        return fail(attachment, EMFILE, "this process has no file descriptors left. Raise `ulimit -n`");
    config.arena = attachment->arena = map_whole(arena, &attachment->arena_size);
    if (config.arena && direct) config.pool = attachment->pool = map_whole(pool, &attachment->pool_size);
    config.arena_size = (int64_t)attachment->arena_size;
    config.pool_size = (int64_t)attachment->pool_size;
    if (config.arena && (config.pool || !direct)) attachment->library = nf_open(&config);
    if (attachment->library) return start_watching(attachment);
    return fail(attachment, ENOMEM, "cannot use the daemon's shared memory: %s. See `ulimit -a`",
                explain(errno));
}

static int open_as(struct attachment *attachment, const char *name) {
    if (!find_daemon(attachment))
        return fail(attachment, ECONNREFUSED, "no daemon answers at %s: %s. %s", attachment->path,
                    explain(errno), START_ONE);
    uint8_t bytes[MAX_REPLY];
    struct packer request = begin_message(bytes, sizeof bytes);
    pack_map(&request, 4);
    pack_text(&request, "direct");
    pack_bool(&request, true);
    pack_text(&request, "op");
    pack_text(&request, "open");
    pack_text(&request, "name");
    pack_text(&request, name);
    pack_text(&request, "ring_version");
    pack_integer(&request, RING_VERSION);
    send_message(attachment, &request);
    int fds[DESCRIPTORS] = {-1, -1, -1, -1, -1};
    struct packed reply = read_message(attachment, bytes, fds);
    memcpy(attachment->bells, fds + 1, sizeof attachment->bells);
    int error = reply.at ? take_welcome(attachment, reply, name, fds[0], fds[4]) : EIO;
    close(fds[0]);
    close(fds[4]);
    return error;
}

int attach(struct attachment *attachment, const char *name,
           void (*testify)(struct attachment *, struct packer *)) {
    *attachment = (struct attachment){.testify = testify, .socket = -1, .bells = {-1, -1, -1}};
    list_init(&attachment->open);
    int error = open_as(attachment, name);
    if (error) detach(attachment);
    return error;
}

void detach(struct attachment *attachment) {
    shutdown(attachment->socket, SHUT_RDWR);
    if (attachment->watching) pthread_join(attachment->watcher, NULL);
    if (attachment->library) nf_destroy(attachment->library);
    attachment->library = NULL;
    if (attachment->arena) munmap(attachment->arena, attachment->arena_size);
    if (attachment->pool) munmap(attachment->pool, attachment->pool_size);
    for (int i = 0; i < 3; i++) close(attachment->bells[i]);
    hold_forks();
    forget(attachment);
    allow_forks();
}
