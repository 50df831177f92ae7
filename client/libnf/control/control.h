/* A connection to the daemon's control socket. A child of fork() loses its copy, which would otherwise keep
 * an endpoint alive after the process that opened it.
 *
 * A function that returns an int gives 0, or an errno with `cause` set: ECONNREFUSED if no daemon answers,
 * EIO if it has gone, EMFILE for want of descriptors, and EINTR if `interrupted` said so. */
#pragma once

#include "base/list.h"
#include "base/msgpack.h"

enum { MAX_CAUSE = 512, MAX_SOCKET_PATH = 256, MOST_FDS = 6 };

struct control {
    int64_t patience;          /* the time limit of each call in microseconds, or NF_NEVER */
    bool (*interrupted)(void); /* whether to give up after a signal; NULL for never */

    int socket;
    char path[MAX_SOCKET_PATH], cause[MAX_CAUSE];
    struct packed message;       /* the latest that was received */
    int fds[MOST_FDS], fd_count; /* received, oldest first, and not yet taken */
    uint8_t *buffer;
    size_t room;
    struct link open; /* in the list of this process's connections */
};

void control_init(struct control *control, int64_t patience, bool (*interrupted)(void));
/* $FABRIC_SOCKET, or "". The variable is ignored if it was inherited from another machine, where it named the
 * private daemon of `fabricctl exec`. */
const char *control_named_socket(void);
/* Sets `path` to that socket, else the user's own daemon if it runs, else the system's. Never waits. */
int control_find(struct control *control);
int control_connect(struct control *control, const char *path);
/* A failure to send is reported by the next receive, since a daemon that refuses us first sends its
 * reason. */
int control_send(struct control *control, const void *message, size_t size);
int control_receive(struct control *control);
int control_take_fd(struct control *control); /* the descriptor, or -1 */
/* Ends the connection, and with it the receive of another thread. */
void control_hang_up(struct control *control);
void control_close(struct control *control); /* it may be called again */
void control_free(struct control *control);  /* after control_close */

/* Sets `cause`, and returns `error`. */
__attribute__((format(printf, 3, 4))) int control_fail(struct control *control, int error, const char *format,
                                                       ...);
int control_lacks_fds(struct control *control);
