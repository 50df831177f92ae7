/* What the MPI programs share. Each runs the cases that its arguments name, and rank 0 says which have
 * passed. */
#pragma once

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define CHECK(condition) ((condition) ? (void)0 : failed(__LINE__, #condition))

static int rank, size;

static inline void failed(int line, const char *condition) {
    fprintf(stderr, "rank %d, line %d: %s is false\n", rank, line, condition);
    MPI_Abort(WORLD, 99);
}

/* Bytes that no other seed, and no other offset in the message, has. */
static inline char byte_at(long seed, long offset) {
    return (char)(((unsigned long)(seed * 1000003 + offset) * 0x9E3779B97F4A7C15U) >> 56);
}

static inline char *fill(char *buffer, long length, long seed) {
    for (long i = 0; i < length; i++) buffer[i] = byte_at(seed, i);
    return buffer;
}

static inline int holds(const char *buffer, long length, long seed) {
    for (long i = 0; i < length; i++)
        if (buffer[i] != byte_at(seed, i)) return 0;
    return 1;
}

static inline int bytes_in(const MPI_Status *status) {
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}

struct test_case {
    const char *name;
    void (*run)(int number);
};

/* An argument is `name` or `name=number`. */
static inline int run_cases(int argc, char **argv, const struct test_case *cases) {
    int threads;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    for (int i = 1; i < argc; i++) {
        char *name = strtok(argv[i], "="), *number = strtok(NULL, "");
        const struct test_case *found = cases;
        while (found->name && strcmp(found->name, name)) found++;
        CHECK(found->name);
        found->run(number ? atoi(number) : 0);
        MPI_Barrier(WORLD);
        if (!rank) printf("%s passed on %d ranks\n", name, size);
    }
    return MPI_Finalize();
}
