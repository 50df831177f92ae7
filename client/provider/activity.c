#include "activity.h"

#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MAX_FILE = 512, ARGUMENTS = 6 };

static void read_file(pid_t thread, const char *name, char text[MAX_FILE]) {
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/self/task/%d/%s", thread, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = file < 0 ? 0 : read(file, text, MAX_FILE - 1);
    text[size > 0 ? size : 0] = 0;
    if (file >= 0) close(file);
}

static bool is_launcher(unsigned long fd) {
    const char *pmi = secure_getenv("PMI_FD");
    return pmi && strtoul(pmi, NULL, 10) == fd;
}

static const char *sleep_if(bool timed, const char *otherwise) { return timed ? "sleep" : otherwise; }

/* Names the activity of a thread that is blocked in this system call. A call with a time-out ends by itself,
 * so it counts as a sleep. */
static const char *blocked_in(long call, const unsigned long *arguments) {
    switch (call) {
    case SYS_nanosleep:
    case SYS_restart_syscall:
    case SYS_clock_nanosleep: return "sleep";
    case SYS_wait4:
    case SYS_waitid: return "child";
    case SYS_read:
    case SYS_readv:
    case SYS_recvfrom:
    case SYS_recvmsg: return is_launcher(arguments[0]) ? "launcher" : "input";
    case SYS_write:
    case SYS_writev:
    case SYS_sendto:
    case SYS_sendmsg: return "output";
    case SYS_fcntl:
    case SYS_flock: return "file lock";
    case SYS_futex: return sleep_if(arguments[3], "thread");
    case SYS_ppoll: return sleep_if(arguments[2], "blocked");
    case SYS_pselect6: return sleep_if(arguments[4], "blocked");
    case SYS_epoll_pwait: return sleep_if((int)arguments[3] >= 0, "blocked");
#ifdef SYS_poll /* newer architectures have only the three above */
    case SYS_poll: return sleep_if((int)arguments[2] >= 0, "blocked");
    case SYS_select: return sleep_if(arguments[4], "blocked");
    case SYS_epoll_wait: return sleep_if((int)arguments[3] >= 0, "blocked");
#endif
    default: return "blocked";
    }
}

static const char *name_activity(pid_t thread) {
    char text[MAX_FILE], *rest;
    read_file(thread, "stat", text);
    const char *state = strrchr(text, ')'); /* the state follows the thread's name */
    if (state && !strncmp(state, ") R", 3)) return "run";
    if (state && !strncmp(state, ") D", 3)) return "disk";
    read_file(thread, "syscall", text);
    long call = strtol(text, &rest, 10);
    if (rest == text) return *text ? "run" : "unknown";
    unsigned long arguments[ARGUMENTS];
    for (int i = 0; i < ARGUMENTS; i++) arguments[i] = strtoul(rest, &rest, 16);
    return blocked_in(call, arguments);
}

static int64_t count_after(const char *text, const char *key) {
    const char *found = strstr(text, key);
    return found ? strtoll(found + strlen(key), NULL, 10) : 0;
}

struct activity activity_of(pid_t thread) {
    char io[MAX_FILE];
    read_file(thread, "io", io);
    return (struct activity){name_activity(thread), count_after(io, "rchar:") + count_after(io, "wchar:")};
}

double cpu_seconds(clockid_t clock) {
    struct timespec used;
    return clock_gettime(clock, &used) ? -1 : (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}
