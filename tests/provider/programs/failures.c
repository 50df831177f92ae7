/* Five public failures of other transports, each as the program that met it. */
#include "common.h"

/* UCX 10423: Ialltoallw is the first traffic, so every pair connects at once. Sizes lie on both sides of a
 * NIC's inline limit and of the provider's, and each buffer is overwritten as soon as MPI allows. */
static void crossing(int unused) {
    static const int LENGTHS[] = {66, 63, 64, 65, 1, 1023, 1024, 1025, 4097};
    char *out = malloc(size * 4097L), *in = malloc(size * 4097L);
    int counts[size], offsets[size];
    MPI_Datatype types[size];
    for (int round = 0; round < 9 + unused; round++) {
        int length = LENGTHS[round % 9];
        for (int peer = 0; peer < size; peer++) {
            counts[peer] = length, offsets[peer] = peer * length, types[peer] = MPI_BYTE;
            fill(out + offsets[peer], length, (rank * size + peer) * 9 + round);
        }
        MPI_Request request;
        MPI_Ialltoallw(out, counts, offsets, types, in, counts, offsets, types, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        memset(out, 0, size * 4097L);
        for (int peer = 0; peer < size; peer++)
            CHECK(holds(in + offsets[peer], length, (peer * size + rank) * 9 + round));
    }
    free(out), free(in);
}

/* UCX 1462: every message is unexpected, and probes must find each once, in its sender's order. */
static void probing(int each) {
    enum { LONGEST = 3000 };
    char *out = malloc((size_t)each * LONGEST), in[LONGEST];
    MPI_Request *sends = malloc((size_t)each * size * sizeof *sends);
    int next[size];
    for (int tag = 0; tag < each; tag++) {
        char *message = fill(out + tag * LONGEST, LONGEST, rank * each + tag);
        for (int peer = 0; peer < size; peer++) {
            next[peer] = 0;
            MPI_Isend(message, (tag * 977 + rank) % LONGEST, MPI_BYTE, peer, tag, WORLD,
                      &sends[tag * size + peer]);
        }
    }
    MPI_Barrier(WORLD);
    MPI_Status found;
    for (int i = 0; i < each * size; i++) {
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found);
        int peer = found.MPI_SOURCE, tag = found.MPI_TAG, length = bytes_in(&found);
        CHECK(tag == next[peer]++ && length == (tag * 977 + peer) % LONGEST);
        MPI_Recv(in, length, MPI_BYTE, peer, tag, WORLD, &found);
        CHECK(holds(in, length, peer * each + tag));
    }
    for (int i = 0; i < each * size; i++) MPI_Wait(&sends[i], MPI_STATUS_IGNORE);
    int more;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &more, &found);
    CHECK(!more);
    free(out), free(sends);
}

/* UCX 6525: the failure was in MPI_Init, with all of a node's ranks starting at once. */
static void starting(int unused) {
    int sum;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(sum == size * (size - 1) / 2 + unused);
}

static void exchange_in_type(MPI_Datatype type) {
    enum { COUNT = 128, LENGTH = COUNT * 4 * sizeof(double) };
    char *out = malloc((size_t)size * LENGTH), *in = malloc((size_t)size * LENGTH);
    for (int peer = 0; peer < size; peer++) fill(out + peer * LENGTH, LENGTH, rank * size + peer);
    int peers[] = {size - 1 - rank, rank}, counts[size], offsets[size];
    for (int i = 0; i < 2; i++) {
        MPI_Request both[2];
        MPI_Status statuses[2];
        MPI_Irecv(in, COUNT, type, peers[i], 0, WORLD, &both[0]);
        MPI_Isend(out + peers[i] * LENGTH, COUNT, type, peers[i], 0, WORLD, &both[1]);
        MPI_Waitall(2, both, statuses);
        CHECK(holds(in, LENGTH, peers[i] * size + rank));
    }
    MPI_Datatype types[size];
    for (int peer = 0; peer < size; peer++)
        counts[peer] = COUNT, offsets[peer] = peer * LENGTH, types[peer] = type;
    MPI_Alltoallw(out, counts, offsets, types, in, counts, offsets, types, WORLD);
    for (int peer = 0; peer < size; peer++) CHECK(holds(in + peer * LENGTH, LENGTH, peer * size + rank));
    free(out), free(in);
}

/* MPICH 6341: a type that is made while many others are alive. */
static void datatypes(int alive) {
    MPI_Datatype *types = malloc((alive + 1L) * sizeof *types);
    for (int i = 0; i <= alive; i++) {
        MPI_Type_contiguous(i < alive ? i % 1024 + 1 : 4, MPI_DOUBLE, &types[i]);
        MPI_Type_commit(&types[i]);
    }
    exchange_in_type(types[alive]);
    for (int i = 0; i <= alive; i++) MPI_Type_free(&types[i]);
    free(types);
}

/* Open MPI 4795: Gather, Bcast and ping-pong where eager sends give way to rendezvous. */
static void switching(int limit) {
    char *own = malloc(limit + 1L), *all = malloc(size * (limit + 1L));
    for (int round = 0; round < 12; round++) {
        int length = limit + 1 - round % 3, root = round % 2 * (size - 1), other = size - 1 - rank;
        MPI_Gather(fill(own, length, rank + round), length, MPI_BYTE, all, length, MPI_BYTE, root, WORLD);
        for (long peer = 0; rank == root && peer < size; peer++)
            CHECK(holds(all + peer * length, length, peer + round));
        MPI_Bcast(own, length, MPI_BYTE, root, WORLD);
        CHECK(holds(own, length, root + round));
        for (int turn = 0; turn < 2 && other != rank; turn++)
            if (turn == (rank < other)) {
                MPI_Send(fill(own, length, rank), length, MPI_BYTE, other, round, WORLD);
            } else {
                MPI_Recv(all, length, MPI_BYTE, other, round, WORLD, MPI_STATUS_IGNORE);
                CHECK(holds(all, length, other));
            }
    }
    free(own), free(all);
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {{"crossing", crossing},   {"probing", probing},
                                             {"starting", starting},   {"datatypes", datatypes},
                                             {"switching", switching}, {0}};
    return run_cases(argc, argv, CASES);
}
