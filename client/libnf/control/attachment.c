#include "control/attachment.h"
#include "base/ring.h"
#include "base/sockets.h"
#include "control/launcher.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

void attachment_init(struct attachment *attachment, int64_t patience, bool (*interrupted)(void)) {
    *attachment =
        (struct attachment){.config = {.own = -1, .daemon = -1, .thread = -1, .notify = -1, .lender = -1}};
    control_init(&attachment->control, patience, interrupted);
}

static int ask_to_open(struct control *control, const char *name, const struct membership *membership) {
    uint8_t bytes[2 * (sizeof *membership + MAX_NAME)];
    struct packer request = {bytes, sizeof bytes, 0};
    pack_map(&request, 6);
    pack_text(pack_key(&request, "op"), "open");
    pack_integer(pack_key(&request, "ring_version"), RING_VERSION);
    pack_bool(pack_key(&request, "direct"), true);
    pack_bool(pack_key(&request, "links"), true);
    pack_text(pack_key(&request, "name"), name);
    membership_pack(pack_key(&request, "job"), membership);
    if (request.size > sizeof bytes) return control_fail(control, EINVAL, "the endpoint's name is too long");
    int error = control_send(control, bytes, request.size);
    return error ? error : control_receive(control);
}

static int take_refusal(struct control *control) {
    char kind[32] = "";
    unpack_text(unpack_field(control->message, "error"), kind, sizeof kind);
    if (unpack_text(unpack_field(control->message, "message"), control->cause, sizeof control->cause))
        return strcmp(kind, "NameInUse") ? EPERM : EADDRINUSE;
    return control_fail(control, EIO, "the answer of the daemon at %s makes no sense", control->path);
}

const char *remedy_for(int error) {
    bool refused = error == EPERM || error == EACCES || error == ENOSYS;
    return refused ? "The call is refused, as by a sandbox: allow it in the policy" : "See `ulimit -a`";
}

/* Maps the next descriptor, and closes it. */
static int take_memory(struct control *control, void **memory, int64_t *size) {
    int fd = control_take_fd(control);
    struct stat file = {0};
    fstat(fd, &file);
    void *mapped = mmap(NULL, (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    int error = errno;
    close(fd);
    if (mapped == MAP_FAILED)
        return control_fail(control, ENOMEM, "cannot map the daemon's shared memory: %s. %s",
                            strerror(error), // NOLINT(*-mt-unsafe)
                            remedy_for(error));
    *memory = mapped;
    *size = file.st_size;
    return 0;
}

int attachment_open(struct attachment *attachment, const char *name) {
    struct control *control = &attachment->control;
    struct nf_config *config = &attachment->config;
    int error = ask_to_open(control, name, &attachment->membership);
    if (error) return error;
    struct packed welcome = unpack_field(control->message, "ok");
    char node[MAX_NAME + 1], given[MAX_NAME + 1];
    if (!unpack_text(unpack_field(welcome, "node"), node, sizeof node) ||
        !unpack_text(unpack_field(welcome, "name"), given, sizeof given) ||
        !unpack_integer(unpack_field(welcome, "eager_limit"), &config->eager_limit) ||
        !unpack_integer(unpack_field(welcome, "spin_us"), &config->spin))
        return take_refusal(control);
    (void)snprintf(attachment->address, sizeof attachment->address, "%s/%s", node, given);
    control->patience = NF_NEVER;
    bool pooled = unpack_integer(unpack_field(welcome, "direct_after"), &config->direct_after);
    bool lending = unpack_integer(unpack_field(welcome, "link_after"), &config->link_after);
    if (control->fd_count < 4 + pooled + lending) return control_lacks_fds(control);
    if ((error = take_memory(control, &config->arena, &config->arena_size))) return error;
    config->own = control_take_fd(control);
    config->daemon = control_take_fd(control);
    config->thread = control_take_fd(control);
    if (pooled && (error = take_memory(control, &config->pool, &config->pool_size))) return error;
    if (pooled) launcher_admit_ranks();
    if (lending) config->lender = control_take_fd(control);
    return 0;
}

int attachment_receive(struct attachment *attachment, enum control_event *event) {
    struct control *control = &attachment->control;
    char text[MAX_CAUSE];
    int error = control_receive(control);
    if (error) return error;
    if (unpack_text(unpack_field(control->message, "fatal"), text, sizeof text))
        return control_fail(control, EIO, "the daemon closed %s: %s", attachment->address, text);
    *event = CONTROL_REPLY;
    if (unpack_text(unpack_field(control->message, "question"), text, sizeof text))
        *event = strcmp(text, "why") ? CONTROL_OTHER : CONTROL_WHY;
    return 0;
}

void attachment_close(struct attachment *attachment) {
    close_if_open(&attachment->config.own);
    close_if_open(&attachment->config.daemon);
    close_if_open(&attachment->config.thread);
    close_if_open(&attachment->config.lender);
    control_close(&attachment->control);
}

void attachment_free(struct attachment *attachment) {
    const struct nf_config *config = &attachment->config;
    if (config->arena) munmap(config->arena, (size_t)config->arena_size);
    if (config->pool) munmap(config->pool, (size_t)config->pool_size);
    control_free(&attachment->control);
}
