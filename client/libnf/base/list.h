/* Intrusive lists and hash tables. Nothing here can fail, so no caller has a change to undo. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* The head of a circular list, or a member. A member of no list points to itself. */
struct link {
    struct link *next, *prev;
};

static inline void list_init(struct link *list) { list->next = list->prev = list; }
static inline bool list_empty(const struct link *list) { return list->next == list; }

/* Inserting before the head appends to the list. */
static inline void list_insert(struct link *before, struct link *item) {
    *item = (struct link){before, before->prev};
    before->prev = before->prev->next = item;
}

static inline void list_remove(struct link *item) {
    item->prev->next = item->next;
    item->next->prev = item->prev;
    list_init(item);
}

static inline int64_t min(int64_t one, int64_t other) { return one < other ? one : other; }

static inline uint64_t hash_mix(uint64_t key) {
    key *= 0x9E3779B97F4A7C15U;
    return key ^ key >> 32;
}

struct keyed {
    struct keyed *next;
    int64_t key;
};

/* A zeroed table is empty, and has one bucket. Without memory to grow, its chains get longer instead. */
struct table {
    struct keyed **buckets, *only;
    size_t mask, count;
};

static inline struct keyed **table_bucket(struct table *table, int64_t key) {
    return table->buckets ? &table->buckets[hash_mix((uint64_t)key) & table->mask] : &table->only;
}

static inline struct keyed *table_find(struct table *table, int64_t key) {
    struct keyed *item = *table_bucket(table, key);
    while (item && item->key != key) item = item->next;
    return item;
}

static inline void table_remove(struct table *table, struct keyed *item) {
    struct keyed **slot = table_bucket(table, item->key);
    while (*slot != item) slot = &(*slot)->next;
    *slot = item->next;
    item->key = 0;
    table->count--;
}

/* Empties the table, and returns its items as one chain. */
static inline struct keyed *table_clear(struct table *table) {
    struct keyed *chain = table->only;
    for (size_t i = 0; table->buckets && i <= table->mask; i++)
        for (struct keyed *item = table->buckets[i], *next; item; item = next) {
            next = item->next;
            item->next = chain;
            chain = item;
        }
    free((void *)table->buckets);
    *table = (struct table){0};
    return chain;
}

static inline void table_add(struct table *table, struct keyed *item, int64_t key) {
    *item = (struct keyed){NULL, key};
    size_t size = 4 * (table->mask + 1);
    struct keyed **more = table->count > table->mask ? calloc(size, sizeof(void *)) : NULL;
    if (more) {
        item->next = table_clear(table);
        *table = (struct table){.buckets = more, .mask = size - 1};
    }
    for (struct keyed *next; item; item = next, table->count++) {
        struct keyed **bucket = table_bucket(table, item->key);
        next = item->next;
        item->next = *bucket;
        *bucket = item;
    }
}
