#include "callers.h"
#include "activity.h"
#include "base/list.h"
#include "base/spin.h"
#include "code.h"
#include "python.h"

#include <errno.h>
#include <execinfo.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    MAX_CALLERS = PYTHON_THREADS - 1, /* leaves room for a main thread that does not poll */
    MAX_DEPTH = 128,
    MAX_OUTSIDE = 64,         /* the most frames of the program's own to report */
    MAX_STACK_SIZE = 5 << 10, /* bytes; no further frame is reported once they take this much */
    CALL_EXPIRY = 5000000,    /* microseconds for which a call is still reported after its last poll */
};

struct thread {
    pthread_t handle;
    pid_t id;
};

/* A thread that has polled. Its frames are return addresses, the innermost first. */
struct caller {
    struct thread thread;
    int64_t noted; /* when the stack was recorded; 0 if this entry is free */
    void *frames[MAX_DEPTH];
    int depth, outside; /* the frames before `outside` are the provider's and the MPI library's */
    const char *entry;  /* the MPI function that the program has called, or NULL */
    int64_t since;      /* the call has not returned since this time; 0 if unknown */
    long faults;        /* the thread's count of page faults at `noted` */
    bool remapped;      /* the page that the call returns to has been mapped in again */
    bool page_shared;   /* another thread runs the code that the call returns to */
    clockid_t clock;
    struct python_stack python;
};

/* These belong to the process and not to a port, since one MPI call may poll several ports. */
static struct caller callers[MAX_CALLERS];
static struct thread main_thread;
static pthread_mutex_t noting = PTHREAD_MUTEX_INITIALIZER;

static struct thread this_thread(void) { return (struct thread){pthread_self(), (pid_t)syscall(SYS_gettid)}; }

void callers_start(void) {
    pthread_mutex_lock(&noting);
    if (!main_thread.id) main_thread = this_thread();
    pthread_mutex_unlock(&noting);
}

void callers_prepare(void) {
    void *frame;
    backtrace(&frame, 1);
    python_prepare();
}

static bool is_mpi(const char *path) {
    static const char *const NAMES[] = {"libmpi.",   "libmpi_", "libmpich", "libmpifort",
                                        "libmpicxx", "libpmpi", "libopen-", "mca_"};
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    for (size_t i = 0; i < sizeof NAMES / sizeof *NAMES; i++)
        if (!strncmp(name, NAMES[i], strlen(NAMES[i]))) return true;
    return false;
}

/* Counts the frames up to the MPI library's outermost. Returns 0 if the MPI library is linked statically. */
static int count_inside(void *const *frames, int depth) {
    while (depth && !is_mpi(code_binary(frames[depth - 1]).path)) depth--;
    return depth;
}

static long faults_of_thread(void) {
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}

/* Returns the thread's own entry, or else recycles the oldest entry. */
static struct caller *entry_of(pid_t id) {
    struct caller *oldest = callers;
    for (struct caller *caller = callers; caller < callers + MAX_CALLERS; caller++) {
        if (caller->thread.id == id) return caller;
        if (caller->noted < oldest->noted) oldest = caller;
    }
    oldest->noted = oldest->since = 0;
    return oldest;
}

static const void *return_address(const struct caller *caller) {
    return caller->outside && caller->outside < caller->depth ? caller->frames[caller->outside] : NULL;
}

/* Whether the thread is known to be still in the call in which it was recorded. */
static bool has_stayed(const struct caller *caller) {
    return caller->since && !caller->remapped && code_is_unmapped(return_address(caller));
}

/* Several threads may return to the same page. Before the page is unmapped again for one thread, this saves
 * the evidence that another thread has returned. */
static void record_returns(void) {
    for (struct caller *caller = callers; caller < callers + MAX_CALLERS; caller++)
        caller->remapped = !has_stayed(caller);
}

/* Records the thread's stack, and how long the thread has been in its call.
 *
 * A healthy loop around one MPI call always shows the same stack, just like a call that never returns. To
 * tell them apart, this unmaps the page of code that the call returns to. A return maps the page in again, by
 * a page fault. If the page is back although this thread has had no fault, then another thread has run code
 * on that page, and the call's age is unknown. */
static void note(struct caller *caller, struct thread thread) {
    const void *before = return_address(caller);
    record_returns();
    bool stayed = !caller->remapped;
    caller->page_shared = caller->since && !stayed && faults_of_thread() == caller->faults;
    caller->thread = thread;
    pthread_getcpuclockid(thread.handle, &caller->clock);
    caller->depth = backtrace(caller->frames, MAX_DEPTH);
    caller->outside = count_inside(caller->frames, caller->depth);
    python_read_own(&caller->python);
    caller->noted = monotonic();
    const void *after = return_address(caller);
    /* Intel's MPI_Recv tail-calls a function without a name, and so leaves no frame. The call instruction in
     * the program still tells which function was called. */
    caller->entry = after ? code_callee(after) : NULL;
    if (!is_mpi(code_binary(caller->entry).path)) caller->entry = NULL;
    if (!stayed || after != before) caller->since = caller->noted;
    if (!after || !code_unmap(after)) caller->since = 0;
    caller->remapped = false;
    caller->faults = faults_of_thread();
}

/* A poll must not wait for the mutex. If the mutex is taken, why.c asks a later poll again. */
void callers_note(int64_t asked) {
    if (pthread_mutex_trylock(&noting)) return;
    int error = errno;
    struct thread thread = this_thread();
    struct caller *caller = entry_of(thread.id);
    if (caller->noted < asked) note(caller, thread);
    errno = error;
    pthread_mutex_unlock(&noting);
}

/* Copies the recent entries, and not only those since `asked`: a call may stop polling without returning. An
 * old entry proves nothing, because the kernel also unmaps pages that have long been unused. */
static int copy_callers(struct caller *copies, int64_t asked) {
    int count = 0;
    pthread_mutex_lock(&noting);
    for (const struct caller *caller = callers; caller < callers + MAX_CALLERS; caller++) {
        if (!caller->noted || monotonic() - caller->noted > CALL_EXPIRY) continue;
        if (cpu_seconds(caller->clock) < 0) continue; /* its thread has ended */
        bool stayed = (caller->since && caller->noted >= asked) || has_stayed(caller);
        copies[count] = *caller;
        if (caller->since && !stayed) copies[count].since = monotonic();
        count++;
    }
    pthread_mutex_unlock(&noting);
    return count;
}

static void pack_outside(struct packer *out, const struct caller *caller) {
    int count = 0;
    struct packer trial = {0};
    for (; count < min(MAX_OUTSIDE, caller->depth - caller->outside) && trial.size < MAX_STACK_SIZE; count++)
        code_pack_address(&trial, caller->frames[caller->outside + count]);
    pack_array(out, (uint32_t)count);
    for (int i = 0; i < count; i++) code_pack_address(out, caller->frames[caller->outside + i]);
}

static void pack_call(struct packer *out, const struct caller *caller, bool is_main) {
    int64_t now = monotonic();
    pack_map(out, 8);
    pack_integer(pack_key(out, "thread"), caller->thread.id);
    pack_bool(pack_key(out, "main"), is_main);
    pack_real(pack_key(out, "cpu"), cpu_seconds(caller->clock));
    pack_real(pack_key(out, "seen"), (double)(now - caller->noted) / 1e6);
    if (caller->since && !caller->page_shared)
        pack_real(pack_key(out, "age"), (double)(now - caller->since) / 1e6);
    else
        pack_text(pack_key(out, "age"), NULL);
    pack_array(pack_key(out, "inside"), (uint32_t)caller->outside + !!caller->entry);
    for (int i = 0; i < caller->outside; i++) code_pack_symbol(out, caller->frames[i]);
    if (caller->entry) code_pack_symbol(out, caller->entry + 1); /* as if it were a return address */
    /* pack_outside reads the ELF headers. In a small binary they may lie on the very page that is watched,
     * which must then be unmapped again. */
    bool watched = has_stayed(caller);
    pack_outside(pack_key(out, "outside"), caller);
    if (watched) code_unmap(return_address(caller));
    python_pack(pack_key(out, "python"), &caller->python);
}

/* The CPU time of the whole process, less the time of the threads that answer `why`. */
static double seconds_of_program(void) {
    static _Thread_local double counted;
    static double answering;
    pthread_mutex_lock(&noting);
    double own = cpu_seconds(CLOCK_THREAD_CPUTIME_ID);
    answering += own - counted;
    counted = own;
    double rest = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID) - answering;
    pthread_mutex_unlock(&noting);
    return rest;
}

void callers_pack(struct packer *out, int64_t asked, struct unseen_peers unseen) {
    struct caller *copies = calloc(MAX_CALLERS + 1, sizeof *copies);
    if (!copies) {
        pack_text(out, NULL);
        return;
    }
    int count = copy_callers(copies, asked);
    bool polls = false;
    for (int i = 0; i < count; i++)
        polls |= copies[i].thread.id == main_thread.id && copies[i].noted >= asked;
    /* Read the activity first. Reading Python's stacks takes the GIL, so a computing thread would look
     * blocked. */
    struct activity activity = activity_of(main_thread.id);
    struct python_stack *stacks[MAX_CALLERS + 1];
    copies[count].python.thread = main_thread.handle;
    for (int i = 0; i <= count; i++) stacks[i] = &copies[i].python;
    python_read(stacks, count + !polls);

    pack_map(out, 7);
    pack_text(pack_key(out, "activity"), polls ? "poll" : activity.name);
    pack_integer(pack_key(out, "io"), activity.io);
    pack_real(pack_key(out, "cpu"), seconds_of_program());
    pack_bool(pack_key(out, "shares_memory"), unseen.shares_memory);
    pack_bool(pack_key(out, "connected"), unseen.connected);
    python_pack(pack_key(out, "python"), stacks[count]);
    pack_array(pack_key(out, "calls"), (uint32_t)count);
    for (int i = 0; i < count; i++) pack_call(out, &copies[i], copies[i].thread.id == main_thread.id);
    free(copies);
}
