/* MPI's matching rules: the earliest receive that fits takes the earliest message that fits. */
#pragma once

#include "base/list.h"

enum { MAX_INDEXES = 4 };

/* A receive's pattern, or a message's envelope. A pattern's source may be NULL, for any, and the bits of the
 * tag that are set in `ignore` are not compared, nor those of the context in `context_ignore`. Which of these
 * it leaves open is its *shape*. */
struct entry {
    struct nf_contact *source;
    int64_t context, tag, ignore, context_ignore;
    int64_t order;                      /* lower is earlier */
    struct link links[1 + MAX_INDEXES]; /* in the queue, and in each of its indexes */
};

/* A list, with hash indexes by shape that are built once a search needs them. Programs use few shapes, so a
 * search takes constant time. With more than MAX_INDEXES, or without memory, it walks the list. */
struct queue {
    struct link entries;
    int64_t count;
    bool of_patterns;
    int indexed;
    struct index {
        bool any_source;
        int64_t ignore, context_ignore;
        struct link *buckets;
        uint64_t mask;
    } indexes[MAX_INDEXES];
};

static inline struct entry *entry_of(struct link *link) { return container_of(link, struct entry, links); }

void queue_init(struct queue *queue, bool of_patterns);
void queue_add(struct queue *queue, struct entry *entry); /* in the position that its `order` gives it */
void queue_remove(struct queue *queue, struct entry *entry);
void queue_change_context(struct queue *queue, struct entry *envelope, int64_t context);
/* The earliest pattern that an envelope fits, or the earliest envelope that fits a pattern. */
struct entry *queue_match(struct queue *queue, const struct entry *other);
