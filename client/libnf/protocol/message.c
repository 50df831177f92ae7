/* The memory of incoming messages, and what their senders are told when they are freed. */
#include "protocol/internal.h"

#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

char *allocate_payload(int64_t size) {
    char *data = malloc(size ? (size_t)size : 1);
    if (data && size / HUGE_PAGE >= 2) { /* small pages cost more to fault in than to fill */
        size_t before = -(uintptr_t)data % HUGE_PAGE;
        madvise(data + before, ((size_t)size - before) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    }
    return data;
}

struct message *message_find(struct session *s, int64_t daemon_id) {
    struct keyed *found = table_find(&s->by_daemon_id, daemon_id);
    return found ? container_of(found, struct message, daemon_id) : NULL;
}

void message_unregister(struct session *s, struct message *message) {
    if (message->daemon_id.key) {
        table_remove(&s->by_daemon_id, &message->daemon_id);
        nf_request *arrival = message->arrival ? request_find(s, message->arrival) : NULL;
        if (arrival) request_finish(s, arrival, NF_OK, NULL);
    }
    if (message->linked) pair_remove_offer(s, message);
    if (message->slotted) direct_ring_remove_offer(message);
}

void message_release(struct session *s, struct message *message) {
    if (message->receipt) send_receipt(s, message->life, message->receipt, message->size);
    message_unregister(s, message);
    if (message->receive) message->receive->message = NULL;
    list_remove(&message->claimed);
    message->life->uses--;
    free(message->data);
    free(s->spare);
    s->spare = message;
}

void message_drop(struct session *s, struct message *queued) {
    queue_remove(&s->unexpected, &queued->envelope);
    message_release(s, queued);
}

void message_decline(struct session *s, struct message *message) {
    if (message->state != MESSAGE_ANNOUNCED || message->slotted) return;
    if (message->linked)
        pair_answer(s, message, false);
    else
        outbox_put_simple(s, R_DECLINE, message->life, message->daemon_id.key, 0);
}

/* No request may be pending. */
void messages_free(struct session *s) {
    while (s->unexpected.count) {
        struct message *message = message_of(entry_of(s->unexpected.entries.next));
        queue_remove(&s->unexpected, &message->envelope);
        list_insert(&s->claimed, &message->claimed);
    }
    for (struct link *link = s->claimed.next, *next; link != &s->claimed; link = next) {
        next = link->next;
        free(container_of(link, struct message, claimed)->data);
        free(container_of(link, struct message, claimed));
    }
    free((void *)s->by_daemon_id.buckets);
    free(s->spare);
}
