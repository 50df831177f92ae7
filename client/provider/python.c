/* A thread in an MPI call may hold the MPI library's locks, so it must never wait for the GIL. If the thread
 * has kept the GIL, as under petsc4py, it reads its own stack. If it has released the GIL, as under mpi4py, a
 * helper thread reads the stack. */
#include "python.h"

#include <dlfcn.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { HELPER_TIMEOUT = 400000000 }; /* nanoseconds to wait for the helper thread */

typedef struct object object;

static struct {
    int (*Py_IsInitialized)(void);
    int (*PyGILState_Ensure)(void);
    void (*PyGILState_Release)(int state);
    void *(*PyGILState_GetThisThreadState)(void);
    object *(*PySys_GetObject)(const char *name);
    object *(*PyObject_CallObject)(object *function, object *arguments);
    object *(*PyObject_GetAttrString)(object *owner, const char *name);
    object *(*PyDict_GetItem)(object *dictionary, object *key);
    object *(*PyLong_FromUnsignedLong)(unsigned long number);
    long (*PyLong_AsLong)(object *number);
    object *(*PyUnicode_EncodeFSDefault)(object *text);
    char *(*PyBytes_AsString)(object *bytes);
    object *(*PyErr_Occurred)(void);
    void (*PyErr_Clear)(void);
    void (*Py_IncRef)(object *any);
    void (*Py_DecRef)(object *any);
    void *(*PyThreadState_GetUnchecked)(void);
    int (*PyGC_Disable)(void), (*PyGC_Enable)(void); /* NULL before 3.10 */
} api;
static _Atomic bool found;

#define LOAD_AS(name, symbol) (*(void **)&api.name = dlsym(RTLD_DEFAULT, symbol))
#define LOAD(name) LOAD_AS(name, #name)

/* A free-threaded interpreter, which _Py_MergeZeroLocalRefcount gives away, is left alone: its frames could
 * change while they are read. */
static void load(void) {
    LOAD(PyGC_Disable);
    LOAD(PyGC_Enable);
    found = LOAD(Py_IsInitialized) && LOAD(PyGILState_Ensure) && LOAD(PyGILState_Release) &&
            LOAD(PyGILState_GetThisThreadState) && LOAD(PySys_GetObject) && LOAD(PyObject_CallObject) &&
            LOAD(PyObject_GetAttrString) && LOAD(PyDict_GetItem) && LOAD(PyLong_FromUnsignedLong) &&
            LOAD(PyLong_AsLong) && LOAD(PyUnicode_EncodeFSDefault) && LOAD(PyBytes_AsString) &&
            LOAD(PyErr_Occurred) && LOAD(PyErr_Clear) && LOAD(Py_IncRef) && LOAD(Py_DecRef) &&
            (LOAD(PyThreadState_GetUnchecked) ||
             LOAD_AS(PyThreadState_GetUnchecked, "_PyThreadState_UncheckedGet")) &&
            !dlsym(RTLD_DEFAULT, "_Py_MergeZeroLocalRefcount");
}

void python_prepare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
}

/* The next four functions need the GIL. They run no Python code, so they keep the GIL and no frame can
 * change. */

static object *attribute(object *owner, const char *name) {
    return owner && !api.PyErr_Occurred() ? api.PyObject_GetAttrString(owner, name) : NULL;
}

/* Keeps the end of a text that is too long. */
static void read_text(object *code, const char *name, char *text, size_t most) {
    object *value = attribute(code, name), *bytes = value ? api.PyUnicode_EncodeFSDefault(value) : NULL;
    const char *whole = bytes ? api.PyBytes_AsString(bytes) : "";
    size_t length = strlen(whole);
    (void)snprintf(text, most + 1, "%s", whole + (length > most ? length - most : 0));
    api.Py_DecRef(bytes);
    api.Py_DecRef(value);
}

/* Returns false for the None that follows the outermost frame. */
static bool read_frame(object *frame, struct python_frame *read) {
    object *code = attribute(frame, "f_code"), *line = attribute(frame, "f_lineno");
    read_text(code, "co_filename", read->file, PYTHON_FILE);
    read_text(code, "co_name", read->function, PYTHON_FUNCTION);
    read->line = line && !api.PyErr_Occurred() ? api.PyLong_AsLong(line) : 0;
    api.Py_DecRef(line);
    api.Py_DecRef(code);
    return !api.PyErr_Occurred();
}

static void read_stack(struct python_stack *stack) {
    bool collects = api.PyGC_Disable && api.PyGC_Disable(); /* finalizers must not run here */
    object *function = api.PySys_GetObject("_current_frames");
    object *threads = function ? api.PyObject_CallObject(function, NULL) : NULL;
    object *key = threads ? api.PyLong_FromUnsignedLong((unsigned long)stack->thread) : NULL;
    object *frame = key ? api.PyDict_GetItem(threads, key) : NULL;
    api.Py_IncRef(frame);
    while (frame && stack->depth < PYTHON_DEPTH && read_frame(frame, &stack->frames[stack->depth])) {
        object *outer = attribute(frame, "f_back");
        api.Py_DecRef(frame);
        frame = outer;
        stack->depth++;
    }
    api.PyErr_Clear();
    api.Py_DecRef(frame);
    api.Py_DecRef(key);
    api.Py_DecRef(threads);
    if (collects) api.PyGC_Enable();
}

void python_read_own(struct python_stack *stack) {
    stack->thread = pthread_self();
    stack->depth = 0;
    void *own = found && api.Py_IsInitialized() ? api.PyGILState_GetThisThreadState() : NULL;
    if (own && own == api.PyThreadState_GetUnchecked() && !api.PyErr_Occurred()) read_stack(stack);
}

/* The helper thread may get the GIL long after `why` has had its answer, so it works on copies of the
 * stacks. */
static struct {
    sem_t done;
    bool running; /* until `done` has been taken */
    int count;
    struct python_stack stacks[PYTHON_THREADS];
} helper_task;

/* If the interpreter shuts down meanwhile, it ends or parks this thread as it does its own daemon threads. */
static void *helper_main(void *unused) {
    if (api.Py_IsInitialized()) {
        int state = api.PyGILState_Ensure();
        for (int i = 0; i < helper_task.count; i++) read_stack(&helper_task.stacks[i]);
        api.PyGILState_Release(state);
    }
    sem_post(&helper_task.done);
    return unused;
}

static bool run_helper(void) {
    pthread_t helper;
    struct timespec end;
    if (sem_init(&helper_task.done, 0, 0) || pthread_create(&helper, NULL, helper_main, NULL)) return false;
    pthread_detach(helper);
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_sec += (end.tv_nsec + HELPER_TIMEOUT) / 1000000000;
    end.tv_nsec = (end.tv_nsec + HELPER_TIMEOUT) % 1000000000;
    helper_task.running = sem_timedwait(&helper_task.done, &end);
    return !helper_task.running;
}

static void read_by_helper(struct python_stack *const *stacks, int count) {
    helper_task.count = 0;
    for (int i = 0; i < count; i++)
        if (!stacks[i]->depth) helper_task.stacks[helper_task.count++] = *stacks[i];
    if (!helper_task.count || !run_helper()) return;
    for (int i = 0, next = 0; i < count; i++)
        if (!stacks[i]->depth) *stacks[i] = helper_task.stacks[next++];
}

void python_read(struct python_stack *const *stacks, int count) {
    static pthread_mutex_t reading = PTHREAD_MUTEX_INITIALIZER; /* `why` asks every port of a process */
    if (!found) return;
    pthread_mutex_lock(&reading);
    if (helper_task.running && !sem_trywait(&helper_task.done)) helper_task.running = false;
    if (!helper_task.running) read_by_helper(stacks, count);
    pthread_mutex_unlock(&reading);
}

void python_pack(struct packer *out, const struct python_stack *stack) {
    pack_array(out, (uint32_t)stack->depth);
    for (const struct python_frame *frame = stack->frames; frame < stack->frames + stack->depth; frame++) {
        pack_array(out, 3);
        pack_bytes(out, frame->file, strlen(frame->file));
        pack_integer(out, frame->line);
        pack_bytes(out, frame->function, strlen(frame->function));
    }
}
