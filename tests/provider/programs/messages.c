/* The parts of MPI that reach each corner of the provider. Every rank has a partner on the other node. */
#include "common.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#define PARTNER (size - 1 - rank)

static void sizes(int longest) {
    char *out = malloc(longest), *in = malloc(longest);
    for (long length = 0; length <= longest; length = length * 3 + 1) {
        MPI_Status status;
        MPI_Sendrecv(fill(out, length, rank), length, MPI_BYTE, PARTNER, 1, in, longest, MPI_BYTE,
                     MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_SOURCE == PARTNER && status.MPI_TAG == 1 && bytes_in(&status) == length);
        CHECK(holds(in, length, PARTNER));
    }
    free(out), free(in);
}

static void strided(int count) {
    int out[2 * count], in[2 * count];
    MPI_Datatype every_other;
    MPI_Type_vector(count, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    for (int i = 0; i < 2 * count; i++) out[i] = rank + i, in[i] = -1;
    MPI_Sendrecv(out, 1, every_other, PARTNER, 0, in, 1, every_other, PARTNER, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 2 * count; i++) CHECK(in[i] == (i % 2 ? -1 : PARTNER + i));
    MPI_Type_free(&every_other);
}

static void synchronous(int tag) {
    int in, done;
    MPI_Request send;
    MPI_Issend(&rank, 1, MPI_INT, PARTNER, tag, WORLD, &send);
    MPI_Probe(PARTNER, tag, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Test(&send, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(&in, 1, MPI_INT, PARTNER, tag, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    CHECK(in == PARTNER);
}

static void to_self(int tag) {
    int in, done = 0;
    MPI_Request send;
    MPI_Issend(&rank, 1, MPI_INT, rank, tag, WORLD, &send);
    MPI_Recv(&in, 1, MPI_INT, rank, tag, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 10 && !done; i++) MPI_Test(&send, &done, MPI_STATUS_IGNORE);
    CHECK(done && in == rank);
}

static void graph(int rounds) {
    for (int in, out, weighted; rounds--;) {
        MPI_Comm made;
        int to[] = {PARTNER, rank, PARTNER}, weights[] = {1, 2, 3};
        MPI_Dist_graph_create(WORLD, 1, &rank, &(int){3}, to, weights, MPI_INFO_NULL, 0, &made);
        MPI_Dist_graph_neighbors_count(made, &in, &out, &weighted);
        CHECK(in == 3 && out == 3);
        MPI_Comm_free(&made);
    }
}

static void cancelled(int tag) {
    int in, was;
    MPI_Request receive;
    MPI_Status status;
    MPI_Irecv(&in, 1, MPI_INT, PARTNER, tag, WORLD, &receive);
    MPI_Cancel(&receive);
    MPI_Wait(&receive, &status);
    MPI_Test_cancelled(&status, &was);
    CHECK(was);
}

static void claimed(int length) {
    char *out = fill(malloc(length), length, rank), *in = malloc(length);
    MPI_Request sends[2];
    MPI_Status statuses[2];
    MPI_Message first;
    MPI_Isend(out, length, MPI_BYTE, PARTNER, 0, WORLD, &sends[0]);
    MPI_Isend(out, 1, MPI_BYTE, PARTNER, 0, WORLD, &sends[1]);
    MPI_Mprobe(MPI_ANY_SOURCE, 0, WORLD, &first, &statuses[0]);
    MPI_Recv(in, length, MPI_BYTE, PARTNER, 0, WORLD, &statuses[1]);
    CHECK(bytes_in(&statuses[0]) == length && bytes_in(&statuses[1]) == 1);
    MPI_Mrecv(in, length, MPI_BYTE, &first, MPI_STATUS_IGNORE);
    CHECK(holds(in, length, PARTNER));
    MPI_Waitall(2, sends, statuses);
    free(out), free(in);
}

static void truncated(int length) {
    char *out = calloc(length, 1), in[8] = "intact";
    MPI_Request send;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Isend(out, length, MPI_BYTE, PARTNER, 0, WORLD, &send);
    int class;
    MPI_Error_class(MPI_Recv(in, 4, MPI_BYTE, PARTNER, 0, WORLD, MPI_STATUS_IGNORE), &class);
    CHECK(class == MPI_ERR_TRUNCATE && in[4] == 'c');
    CHECK(MPI_Wait(&send, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    free(out);
}

/* Beyond any budget for eager sends, MPI_Isend must still return. */
static void unexpected(int count) {
    enum { LENGTH = 512 };
    char *out = fill(malloc(count + LENGTH), count + LENGTH, 0), in[LENGTH];
    MPI_Request *sends = malloc(count * sizeof *sends);
    for (int i = 0; i < count; i++) MPI_Isend(out + i, LENGTH, MPI_BYTE, PARTNER, 0, WORLD, &sends[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < count; i++) {
        MPI_Recv(in, LENGTH, MPI_BYTE, PARTNER, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(!memcmp(in, out + i, LENGTH));
    }
    for (int i = 0; i < count; i++) MPI_Wait(&sends[i], MPI_STATUS_IGNORE);
    free(out), free(sends);
}

static void *converse(void *tag) {
    for (long i = 0, in; i < 200; i++) {
        MPI_Sendrecv(&i, 1, MPI_LONG, PARTNER, *(int *)tag, &in, 1, MPI_LONG, PARTNER, *(int *)tag, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(in == i);
    }
    return NULL;
}

static void threads(int count) {
    pthread_t all[count];
    int tags[count];
    for (int i = 0; i < count; i++) tags[i] = i, pthread_create(&all[i], NULL, converse, &tags[i]);
    for (int i = 0; i < count; i++) pthread_join(all[i], NULL);
}

/* MPICH makes these of untagged messages, and they fill its multi-receive buffers over and over. */
static void one_sided(int length) {
    char *exposed, *own = malloc(length);
    MPI_Win window;
    MPI_Win_allocate(length, 1, MPI_INFO_NULL, WORLD, &exposed, &window);
    for (int round = 0; round < 3; round++) {
        MPI_Win_fence(0, window);
        MPI_Put(fill(own, length, rank + round), length, MPI_BYTE, PARTNER, 0, length, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(exposed, length, PARTNER + round));
        MPI_Get(fill(own, length, -1), length, MPI_BYTE, PARTNER, 0, length, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(own, length, rank + round));
    }
    MPI_Win_free(&window);
    free(own);
}

/* Checked traffic of all sizes, until rank 0's input ends. */
static void stream(int longest) {
    for (int going = 1, round = 0; going; round++) {
        sizes(longest);
        if (!rank && !round) puts("streaming"), fflush(stdout);
        going = !poll(&(struct pollfd){.fd = 0, .events = POLLIN}, !rank, 0);
        MPI_Bcast(&going, 1, MPI_INT, 0, WORLD);
    }
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {{"sizes", sizes},
                                             {"strided", strided},
                                             {"synchronous", synchronous},
                                             {"to_self", to_self},
                                             {"graph", graph},
                                             {"cancelled", cancelled},
                                             {"claimed", claimed},
                                             {"truncated", truncated},
                                             {"unexpected", unexpected},
                                             {"threads", threads},
                                             {"one_sided", one_sided},
                                             {"stream", stream},
                                             {0}};
    return run_cases(argc, argv, CASES);
}
