/* Queues and tables, beside models that search everything. */
#include "base/match.h"
#include "chance.h"

enum { MOST = 600 };

static char contacts[3];
static const int64_t IGNORED[] = {0, -1, 0xF, 0xF0, 1, 0x11};

static void invent(struct entry *entry, bool pattern, int64_t shapes) {
    entry->source = pattern && !below(3) ? NULL : (struct nf_contact *)&contacts[below(3)];
    entry->context = below(2) * INT64_MAX ^ below(2);
    entry->tag = below(40);
    entry->ignore = pattern && !below(3) ? IGNORED[below(shapes)] : 0;
    entry->context_ignore = pattern && shapes % 2 ? below(2) : 0;
}

static bool fits(const struct entry *pattern, const struct entry *envelope) {
    return (pattern->context | pattern->context_ignore) == (envelope->context | pattern->context_ignore) &&
           (pattern->tag | pattern->ignore) == (envelope->tag | pattern->ignore) &&
           (!pattern->source || pattern->source == envelope->source);
}

static void the_earliest_that_fits_is_found(bool of_patterns, int64_t shapes) {
    static struct entry entries[MOST];
    bool queued[MOST] = {0};
    struct queue queue;
    queue_init(&queue, of_patterns);
    int64_t order = 0;
    for (int i = 0; i < MOST; i++) entries[i].order = 0;
    for (int step = 0; step < 3000; step++) {
        int64_t i = below(MOST);
        if (!queued[i] && below(3000) > step) {
            if (!entries[i].order || below(4)) { /* or else it is put back, in its old place */
                invent(&entries[i], of_patterns, shapes);
                entries[i].order = ++order;
            }
            queue_add(&queue, &entries[i]);
            queued[i] = true;
        }
        struct entry other, *earliest = NULL;
        invent(&other, !of_patterns, shapes);
        for (struct entry *entry = entries; entry < entries + MOST; entry++)
            if (queued[entry - entries] && (of_patterns ? fits(entry, &other) : fits(&other, entry)))
                if (!earliest || entry->order < earliest->order) earliest = entry;
        CHECK(queue_match(&queue, &other) == earliest);
        if (earliest && below(3000) < step) {
            queue_remove(&queue, earliest);
            queued[earliest - entries] = false;
        }
    }
    while (queue.count) queue_remove(&queue, entry_of(queue.entries.next));
}

static void a_table_finds_what_it_holds(void) {
    static struct keyed items[MOST];
    struct table table = {0};
    for (int i = 0; i < MOST; i++) items[i].key = 0;
    for (int step = 0; step < 5000; step++) {
        int64_t i = below(MOST), key = (i + 1) << 20;
        CHECK(table_find(&table, key) == (items[i].key ? &items[i] : NULL));
        if (items[i].key)
            table_remove(&table, &items[i]);
        else
            table_add(&table, &items[i], key);
    }
    table_clear(&table);
}

int main(void) {
    for (int round = 0; round < 36; round++) {
        failing_percent = round % 3 * 45;
        the_earliest_that_fits_is_found(round % 2, 1 + round / 6);
        a_table_finds_what_it_holds();
    }
}
