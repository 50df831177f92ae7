#include "base/match.h"

enum { SHORT = 8 }; /* a queue this short is quicker to walk than to index */
/* Past this many, envelopes are indexed as they come, so that the first search need not pause for all. */
enum { LONG = 4096 };

static const struct entry BY_TAG = {0}; /* the shape that leaves only the source open */

static bool fits(const struct queue *queue, const struct entry *member, const struct entry *other) {
    const struct entry *pattern = queue->of_patterns ? member : other;
    return !((member->context ^ other->context) & ~pattern->context_ignore) &&
           !((member->tag ^ other->tag) & ~pattern->ignore) &&
           (!pattern->source || member->source == other->source);
}

static bool has_shape(const struct index *index, const struct entry *pattern) {
    return index->any_source == !pattern->source && index->ignore == pattern->ignore &&
           index->context_ignore == pattern->context_ignore;
}

static struct link *bucket(const struct index *index, const struct entry *entry) {
    uint64_t key = hash_mix((uint64_t)(entry->context & ~index->context_ignore) +
                            (index->any_source ? 0 : hash_mix((uintptr_t)entry->source)));
    return &index->buckets[hash_mix(key + (uint64_t)(entry->tag & ~index->ignore)) & index->mask];
}

/* A new entry goes last. One that is put back belongs near the front. */
static void insert(struct link *list, struct entry *entry, int slot) {
    struct link *next = list;
    if (!list_empty(list) && entry_of(list->prev - slot)->order > entry->order)
        for (next = list->next; entry_of(next - slot)->order < entry->order;) next = next->next;
    list_insert(next, &entry->links[slot]);
}

/* An envelope is added to every index, and a pattern only to the index of its shape. An entry that is known
 * to be the `last` is not compared with its neighbour, which in a long queue would be a cache miss. */
static bool add_to_index(struct queue *queue, struct entry *entry, int i, bool last) {
    list_init(&entry->links[1 + i]);
    if (queue->of_patterns && !has_shape(&queue->indexes[i], entry)) return false;
    struct link *list = bucket(&queue->indexes[i], entry);
    last ? list_insert(list, &entry->links[1 + i]) : insert(list, entry, 1 + i);
    return true;
}

static void drop_indexes(struct queue *queue) {
    while (queue->indexed) free(queue->indexes[--queue->indexed].buckets);
}

/* The number of the index for a pattern's shape, which is built if need be; or -1. */
static int index_for(struct queue *queue, const struct entry *pattern) {
    for (int i = 0; i < queue->indexed; i++)
        if (has_shape(&queue->indexes[i], pattern)) return i;
    uint64_t size = 64;
    while (size < 2 * (uint64_t)queue->count) size *= 2;
    struct link *buckets = queue->indexed < MAX_INDEXES ? malloc(size * sizeof *buckets) : NULL;
    if (!buckets) return -1;
    for (uint64_t i = 0; i < size; i++) list_init(&buckets[i]);
    queue->indexes[queue->indexed] =
        (struct index){!pattern->source, pattern->ignore, pattern->context_ignore, buckets, size - 1};
    for (struct link *link = queue->entries.next; link != &queue->entries; link = link->next)
        add_to_index(queue, entry_of(link), queue->indexed, true);
    return queue->indexed++;
}

void queue_init(struct queue *queue, bool of_patterns) {
    *queue = (struct queue){.of_patterns = of_patterns};
    list_init(&queue->entries);
}

void queue_add(struct queue *queue, struct entry *entry) {
    insert(&queue->entries, entry, 0);
    queue->count++;
    if (!queue->indexed) {
        if (queue->count % LONG == 0 && !queue->of_patterns) index_for(queue, &BY_TAG);
        return;
    }
    bool indexed = false;
    for (int i = 0; i < queue->indexed; i++) indexed |= add_to_index(queue, entry, i, false);
    bool outgrown = (uint64_t)queue->count > queue->indexes[0].mask;
    if (outgrown || (!indexed && index_for(queue, entry) < 0)) drop_indexes(queue);
}

void queue_remove(struct queue *queue, struct entry *entry) {
    for (int slot = 0; slot <= queue->indexed; slot++) list_remove(&entry->links[slot]);
    if (!--queue->count) drop_indexes(queue);
}

void queue_change_context(struct queue *queue, struct entry *envelope, int64_t context) {
    int64_t changed = envelope->context ^ context;
    envelope->context = context;
    for (int i = 0; i < queue->indexed; i++) {
        if (!(changed & ~queue->indexes[i].context_ignore)) continue;
        list_remove(&envelope->links[1 + i]);
        add_to_index(queue, envelope, i, false);
    }
}

static struct entry *first_fit(struct queue *queue, struct link *list, int slot, const struct entry *other) {
    for (struct link *link = list->next; link != list; link = link->next)
        if (fits(queue, entry_of(link - slot), other)) return entry_of(link - slot);
    return NULL;
}

static struct entry *look_up(struct queue *queue, int i, const struct entry *other) {
    if (i < 0) return first_fit(queue, &queue->entries, 0, other);
    return first_fit(queue, bucket(&queue->indexes[i], other), 1 + i, other);
}

/* An index by tag serves a pattern with a source too, for as long as few senders share the tag. */
static struct entry *find_envelope(struct queue *queue, const struct entry *pattern) {
    if (queue->indexed && has_shape(queue->indexes, &BY_TAG) && !pattern->ignore &&
        !pattern->context_ignore) {
        struct link *list = bucket(queue->indexes, pattern), *link = list->next;
        for (int steps = 0; steps < 2 * SHORT && link != list; steps++, link = link->next)
            if (fits(queue, entry_of(link - 1), pattern)) return entry_of(link - 1);
        if (link == list) return NULL;
    }
    return look_up(queue, index_for(queue, pattern), pattern);
}

static bool index_patterns(struct queue *queue) {
    for (struct link *link = queue->entries.next; link != &queue->entries; link = link->next)
        if (index_for(queue, entry_of(link)) < 0) {
            drop_indexes(queue);
            return false;
        }
    return true;
}

struct entry *queue_match(struct queue *queue, const struct entry *other) {
    if (!queue->count) return NULL;
    if (fits(queue, entry_of(queue->entries.next), other)) return entry_of(queue->entries.next);
    if (queue->count <= SHORT) return look_up(queue, -1, other);
    if (!queue->of_patterns) return find_envelope(queue, other);
    if (!queue->indexed && !index_patterns(queue)) return look_up(queue, -1, other);
    struct entry *earliest = NULL;
    for (int i = 0; i < queue->indexed; i++) {
        struct entry *found = look_up(queue, i, other);
        if (found && (!earliest || found->order < earliest->order)) earliest = found;
    }
    return earliest;
}
