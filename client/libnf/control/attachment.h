/* One endpoint's connection to its daemon, with the memory and the descriptors that the daemon's reply to
 * `open` brings. Errors are those of control.h. */
#pragma once

#include "base/constants.h"
#include "control/control.h"
#include "control/membership.h"
#include "nf.h"

struct attachment {
    struct control control;
    struct nf_config config; /* all that the daemon decides; the caller adds `connect_timeout` and `notify` */
    struct membership membership; /* the caller fills it in before attachment_open */
    char address[2 * MAX_NAME + 2];
    nf_endpoint *library; /* the caller sets it, from nf_open */
};

void attachment_init(struct attachment *attachment, int64_t patience, bool (*interrupted)(void));
/* Opens an endpoint on `control`, which must be connected, and has no time limit afterwards. With no `name`,
 * the daemon makes one up. A refusal is left in `control.message`. It is EADDRINUSE if another endpoint has
 * the name, and otherwise EPERM. */
int attachment_open(struct attachment *attachment, const char *name);

enum control_event { CONTROL_REPLY, CONTROL_WHY, CONTROL_OTHER };

/* Receives the daemon's next message to an open endpoint. After an error there will be no more. */
int attachment_receive(struct attachment *attachment, enum control_event *event);
/* After nf_stop, or a failure to open. It may be called again. */
void attachment_close(struct attachment *attachment);
/* After nf_destroy. Unmaps the memory. */
void attachment_free(struct attachment *attachment);
/* Advice for the user, given the errno of a call that failed to give us memory, a descriptor or a thread. */
const char *remedy_for(int error);
