#include "job.h"
#include "list.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

size_t name_length(const char *text) {
    return strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-");
}

/* Python loads MPI libraries with RTLD_LOCAL, so the global scope would not do. */
void *symbol_near(const void *caller, const char *name) {
    Dl_info place;
    void *object = dladdr(caller, &place) ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *symbol = dlsym(object ? object : RTLD_DEFAULT, name);
    if (object) dlclose(object);
    return symbol;
}

/* The environment as the launcher made it. Open MPI, finding no launcher, sets a launcher's variables itself.
 */
struct environment {
    char *text;
    size_t size;
};

/* A file of /proc that holds strings, each with its NUL. */
static struct environment read_strings(const char *path) {
    struct environment found = {0};
    FILE *in = fopen(path, "re"), *out = in ? open_memstream(&found.text, &found.size) : NULL;
    for (int byte; out && (byte = getc(in)) != EOF;) (void)putc(byte, out);
    if (out) (void)fclose(out);
    if (in) (void)fclose(in);
    return found;
}

static const char *variable(struct environment environment, const char *name) {
    if (!environment.text) return secure_getenv(name);
    size_t length = strlen(name);
    for (char *entry = environment.text; entry < environment.text + environment.size;
         entry += strlen(entry) + 1)
        if (!strncmp(entry, name, length) && entry[length] == '=') return entry + length + 1;
    return NULL;
}

static long number(struct environment environment, const char *name, long otherwise) {
    const char *text = variable(environment, name);
    return text ? strtol(text, NULL, 10) : otherwise;
}

/* Innermost first: a launcher is often started by another, and its ranks inherit the variables of both. */
static void find_place(struct job *job, struct environment env) {
    static const char *const LAUNCHERS[][2] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                               {"PMI_RANK", "PMI_SIZE"},
                                               {"PMI_ID", "MPI_LOCALNRANKS"},
                                               {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};
    job->size = 1;
    for (size_t i = 0; i < sizeof LAUNCHERS / sizeof *LAUNCHERS; i++)
        if (variable(env, LAUNCHERS[i][0])) {
            job->rank = labs(number(env, LAUNCHERS[i][0], 0));
            job->size = number(env, LAUNCHERS[i][1], 1);
            return;
        }
}

static uint32_t digest(const char *text, uint64_t salt) {
    for (; *text; text++) salt = hash_mix(salt + (unsigned char)*text);
    return (uint32_t)salt;
}

/* Hydra names no job, but the proxy on each host is told the address of the one mpiexec. */
static uint32_t hydra_job(pid_t proxy) {
    static const char OPTION[] = "--control-port";
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/%d/cmdline", proxy);
    struct environment words = read_strings(path);
    const char *option = words.text ? memmem(words.text, words.size, OPTION, sizeof OPTION) : NULL;
    uint32_t job = option ? digest(option + sizeof OPTION, 0) : (uint32_t)proxy;
    free(words.text);
    return job;
}

static void find_name(struct job *job, struct environment env) {
    const char *given = variable(env, "FABRIC_JOB"), *pmix = variable(env, "PMIX_NAMESPACE");
    struct ucred proxy;
    socklen_t size = sizeof proxy;
    bool hydra = variable(env, "MPI_LOCALNRANKS") &&
                 !getsockopt((int)number(env, "PMI_FD", -1), SOL_SOCKET, SO_PEERCRED, &proxy, &size);
    if ((given && *given) || (pmix && *pmix))
        (void)snprintf(job->name, sizeof job->name, "%s", given && *given ? given : pmix);
    else if (!hydra && variable(env, "SLURM_STEP_ID"))
        (void)snprintf(job->name, sizeof job->name, "slurm-%ld-%ld", number(env, "SLURM_JOB_ID", 0),
                       number(env, "SLURM_STEP_ID", 0));
    else if (hydra)
        (void)snprintf(job->name, sizeof job->name, "hydra-%06" PRIx32, hydra_job(proxy.pid) & 0xffffffU);
    job->made_up = !job->name[0] || number(env, "PMI_SPAWNED", 0);
    if (!job->name[0]) (void)snprintf(job->name, sizeof job->name, "pid%d", getpid());
    for (char *at = job->name; *(at += name_length(at));) *at = '-';
    /* Hydra gives each spawned world the ranks of the first again, and its parents remember the dead. */
    if (number(env, "PMI_SPAWNED", 0)) job_digest_name(job, (uint64_t)getpid());
}

/* A library that does not understand its launcher makes each process a world of its own, and says nothing. */
static const char *check_launcher(const struct job *job, struct environment env, const void *caller) {
    bool pmix = variable(env, "PMIX_RANK"), pmi = variable(env, "PMI_RANK") || variable(env, "PMI_PORT");
    bool slurm_pmi = variable(env, "PMI_JOBID") && symbol_near(caller, "orte_init"); /* until Open MPI 4 */
    if (job->size > 1 && job->library == OPEN_MPI && !pmix && !slurm_pmi)
        return "this program uses Open MPI, which does not understand its launcher, so each process would "
               "run "
               "alone as rank 0. Start it with `fabricctl exec mpirun` (Open MPI's own), or `srun "
               "--mpi=pmix`";
    if (job->size > 1 && job->library == MPICH && !pmi && !(pmix && symbol_near(caller, "PMIx_Init")))
        return "this program uses MPICH, which does not understand its launcher, so each process would run "
               "alone as rank 0. Start it with `fabricctl run`, MPICH's own `mpiexec`, or `srun --mpi=pmi2`";
    return NULL;
}

const char *job_find(struct job *job, const void *caller, uint64_t tag_format) {
    *job = (struct job){.library = symbol_near(caller, "ompi_mpi_comm_world") ? OPEN_MPI
                                   : symbol_near(caller, "MPIR_Dup_fn")       ? MPICH
                                                                              : OTHER_LIBRARY};
    while (job->tag_bits < 31 && tag_format >> job->tag_bits & 1) job->tag_bits++;
    struct environment env = read_strings("/proc/self/environ");
    find_place(job, env);
    find_name(job, env);
    const char *problem = check_launcher(job, env, caller);
    free(env.text);
    return problem;
}

void job_digest_name(struct job *job, uint64_t salt) {
    (void)snprintf(job->name, sizeof job->name, "%08" PRIx32, digest(job->name, salt));
}

/* MPICH has, from the bottom, the tag, a context id, and a bit for the answer to a synchronous send. The id's
 * lowest bit marks a collective, and its communicator's number starts at the fifth. Open MPI has a signed
 * tag, negative in a collective, two bits for synchronous sends, and the communicator's number. */
struct meaning job_read_tag(const struct job *job, uint64_t tag, uint64_t ignore) {
    struct meaning meaning = {.context = 1, .tag = ignore ? -1 : (int64_t)(tag & INT64_MAX)};
    uint64_t communicator = 0;
    if (job->library == OTHER_LIBRARY) return meaning;
    if (job->library == MPICH) {
        uint64_t above = tag >> job->tag_bits;
        meaning.tag = (int64_t)(tag - (above << job->tag_bits));
        meaning.collective = above & 1;
        communicator = (above & 0xFFFF) >> 4;
        meaning.acknowledgement = above >> (job->tag_bits == 31 ? 20 : 16) & 1;
    } else {
        meaning.tag = (int64_t)(tag & INT32_MAX);
        meaning.collective = tag >> 31 & 1;
        communicator = tag >> 34;
        meaning.acknowledgement = tag >> 33 & 1;
    }
    if (ignore & 1) meaning.tag = -1;
    meaning.context += (int64_t)(2 * communicator) + meaning.collective;
    if (communicator < 2)
        (void)snprintf(meaning.communicator, sizeof meaning.communicator, "MPI_COMM_%s",
                       communicator ? "SELF" : "WORLD");
    else
        (void)snprintf(meaning.communicator, sizeof meaning.communicator, "communicator %" PRIu64,
                       communicator);
    return meaning;
}
