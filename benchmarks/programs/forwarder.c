/* The least that a daemon between two programs can cost: forwarder CORE CORE
 *
 * Each core has a client and a daemon, which share two counters and hand the core over with sched_yield.
 * The daemons share one TCP connection. Nothing is matched, acknowledged or even copied.
 * It takes orders as pair.py does, and only plays ping-pong.
 */
#define _GNU_SOURCE
#include <err.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define CHECK(call) ((call) < 0 ? err(1, #call) : (void)0)

enum { FRAME = 80, BATCH = 500, MAX_BATCHES = 4096 };

struct node {
    _Alignas(4096) atomic_long sent;
    atomic_long received;
    int core, socket;
};

static void pin(const struct node *node) {
    cpu_set_t cores = {0};
    CPU_SET(node->core, &cores);
    CHECK(sched_setaffinity(0, sizeof cores, &cores));
}

static void await(atomic_long *counter, long count) {
    while (*counter < count)
        sched_yield();
}

static void forward(struct node *node, int speaks_first) {
    char frame[FRAME] = {0};
    for (long count = speaks_first;; count++) {
        if (count) {
            await(&node->sent, count);
            CHECK(send(node->socket, frame, FRAME, 0));
        }
        while (recv(node->socket, frame, FRAME, MSG_DONTWAIT) <= 0) {}
        node->received++;
    }
}

static void echo(struct node *node) {
    for (long count = 1;; count++) {
        await(&node->received, count);
        node->sent++;
    }
}

static int is_child_on(const struct node *node) {
    pid_t child;
    CHECK(child = fork());
    if (child)
        return 0;
    CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    pin(node);
    return 1;
}

static void connect_nodes(struct node *nodes) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    CHECK(bind(listener, (struct sockaddr *)&address, size));
    CHECK(listen(listener, 1));
    CHECK(getsockname(listener, (struct sockaddr *)&address, &size));
    CHECK(connect(nodes[0].socket = socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&address, size));
    CHECK(nodes[1].socket = accept(listener, NULL, NULL));
    for (int i = 0; i < 2; i++)
        CHECK(setsockopt(nodes[i].socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int ascending(const void *one, const void *other) {
    return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

static double median_latency(struct node *node, double seconds) {
    static double times[MAX_BATCHES];
    int batches = 0;
    for (double end = now() + seconds; !batches || (now() < end && batches < MAX_BATCHES); batches++) {
        double began = now();
        for (int i = 0; i < BATCH; i++)
            await(&node->received, ++node->sent);
        times[batches] = (now() - began) / (2 * BATCH);
    }
    qsort(times, batches, sizeof *times, ascending);
    return times[batches / 2];
}

int main(int count, char **arguments) {
    struct node *nodes = mmap(NULL, 2 * sizeof *nodes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (count != 3 || nodes == MAP_FAILED)
        errx(2, "usage: forwarder CORE CORE");
    for (int i = 0; i < 2; i++)
        nodes[i].core = atoi(arguments[i + 1]);
    connect_nodes(nodes);
    for (int i = 0; i < 2; i++)
        if (is_child_on(&nodes[i]))
            forward(&nodes[i], i == 0);
    if (is_child_on(&nodes[1]))
        echo(&nodes[1]);
    pin(&nodes[0]);
    setlinebuf(stdout);
    puts("ready");
    char line[100];
    for (double seconds; fgets(line, sizeof line, stdin) && sscanf(line, "%*d %*d %lf", &seconds) == 1;)
        printf("{\"median\": %g}\n", median_latency(&nodes[0], seconds));
}
