/* A writer and a reader on two threads, each of which sleeps whenever it may. A missed wake-up is a hang. */
#include "base/ring.h"
#include "base/list.h"
#include "chance.h"

#include <pthread.h>
#include <semaphore.h>

enum { RECORDS = 200000 };

static struct ring_words words;
static char data[RING_SIZE], noise[MAX_INLINE + 256];
static sem_t doorbell, room;

static struct record numbered(int64_t number) {
    uint64_t hash = hash_mix((uint64_t)number);
    struct record record = {.kind = hash & 1 ? R_SEND : R_PART, .handle = number, .tag = INT64_MAX - number};
    record.length = (uint32_t)((hash >> 8) % (number % 100 ? 100 : MAX_INLINE + 1));
    record.shared_offset = record.kind == R_SEND ? 0 : number;
    return record;
}

static void *write_all(void *unused) {
    struct ring ring = {.words = &words, .data = data, .size = RING_SIZE};
    for (int64_t number = 0; number < RECORDS; number++) {
        struct record record = numbered(number);
        while (!ring_write(&ring, &record, noise + number % 256)) sem_wait(&room);
        if (ring_claim_wakeup(&ring)) sem_post(&doorbell);
    }
    return unused;
}

int main(void) {
    for (size_t i = 0; i < sizeof noise; i++) noise[i] = (char)below(256);
    sem_init(&doorbell, 0, 0);
    sem_init(&room, 0, 0);
    pthread_t writer;
    pthread_create(&writer, NULL, write_all, NULL);
    struct ring ring = {.words = &words, .data = data, .size = RING_SIZE};
    for (int64_t number = 0; number < RECORDS; number++) {
        while (!ring_ready(&ring))
            if (ring_arm(&ring)) sem_wait(&doorbell);
        struct record record, expected = numbered(number);
        const char *payload = ring_peek(&ring, &record);
        CHECK(payload && !memcmp(&record, &expected, sizeof record));
        CHECK(!memcmp(payload, noise + number % 256, record.length));
        ring.position += footprint(&record);
        if (ring_release(&ring)) sem_post(&room);
    }
    pthread_join(writer, NULL);
    CHECK(!ring_ready(&ring));
}
