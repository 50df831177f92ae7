/* NF_RETIRE: discards the messages for which the program has said that no receive will come. */
#include "protocol/internal.h"

/* In this context, the tags under `below` are retired. */
struct retired {
    struct keyed context;
    int64_t below;
};

static struct retired *retired_in(struct session *s, int64_t context) {
    struct keyed *found = table_find(&s->retired, context);
    return found ? container_of(found, struct retired, context) : NULL;
}

/* A message whose send cannot have returned is kept even so. Declining it would make the send succeed, so its
 * sender is left to take it back. */
bool message_is_retired(struct session *s, const struct message *message) {
    const struct retired *retired = retired_in(s, message->envelope.context);
    if (!retired || message->envelope.tag >= retired->below) return false;
    return message->state == MESSAGE_WHOLE || message->state == MESSAGE_MOVING ||
           message->flags & F_BUFFERABLE;
}

/* Without memory this does nothing, and the next NF_RETIRE makes up for it. */
void receive_retire(struct session *s, nf_request *request) {
    struct retired *retired = retired_in(s, request->envelope.context);
    if (!retired && (retired = calloc(1, sizeof *retired)))
        table_add(&s->retired, &retired->context, request->envelope.context);
    struct entry pattern = {.context = request->envelope.context};
    while (retired && retired->below < request->envelope.tag) {
        pattern.tag = retired->below++;
        struct entry *first = queue_match(&s->unexpected, &pattern);
        struct link *link = first ? first->links : &s->unexpected.entries;
        for (struct link *next; link != &s->unexpected.entries; link = next) {
            struct message *message = message_of(entry_of(link));
            next = link->next;
            if (!message_is_retired(s, message)) continue;
            message_decline(s, message);
            message_drop(s, message);
        }
    }
    request_finish(s, request, NF_OK, NULL);
}

void retired_free(struct session *s) {
    for (struct keyed *item = table_clear(&s->retired), *next; item; item = next) {
        next = item->next;
        free(container_of(item, struct retired, context));
    }
}
