#include "job.h"
#include "base/list.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* In Intel MPI's tags, the MPI tag and the sender's rank share 40 bits. The context id lies between them. */
enum { INTEL_SHARED_BITS = 40, INTEL_ACK_BIT = 60 };

/* Python loads MPI libraries with RTLD_LOCAL, so their symbols are not in the global scope. */
void *symbol_near(const void *caller, const char *name) {
    Dl_info info;
    void *object = dladdr(caller, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *symbol = dlsym(object ? object : RTLD_DEFAULT, name);
    if (object) dlclose(object);
    return symbol;
}

uint64_t hash_text(const char *text, size_t length, uint64_t salt) {
    for (size_t i = 0; i < length; i++) salt = hash_mix(salt + (unsigned char)text[i]);
    return salt;
}

static uint32_t digest(const char *text, uint64_t salt) {
    return (uint32_t)hash_text(text, strlen(text), salt) & 0xffffffU;
}

/* The launcher's name for the job is shortened and given a digest, because an address has little room. That
 * also leaves the launcher's name free for a `nodefabric.join()` in the same process. */
static void choose_name(struct job *job, const char *found, struct strings env) {
    const char *given = strings_variable(env, "FABRIC_JOB"), *spawn = strings_variable(env, "PMI_SPAWNED");
    bool spawned = spawn && strtol(spawn, NULL, 10);
    if (given && *given)
        (void)snprintf(job->name, sizeof job->name, "%s", found);
    else if (*found)
        (void)snprintf(job->name, sizeof job->name, "%.16s-%06" PRIx32, found, digest(found, 0));
    else
        (void)snprintf(job->name, sizeof job->name, "pid%d", getpid());
    job->private_name = !*found || spawned;
    /* Hydra numbers the ranks of each spawned world from 0 again, and the parents remember the names that
     * have ended. So each spawned process needs a name of its own. */
    if (spawned) job_digest_name(job, (uint64_t)getpid());
}

/* An MPI library that does not understand its launcher silently runs each process as a world of one rank.
 * Returns the error message for that case, or NULL. */
static const char *check_launcher(const struct job *job, struct strings env, const void *caller) {
    bool pmix = strings_variable(env, "PMIX_RANK"),
         pmi = strings_variable(env, "PMI_RANK") || strings_variable(env, "PMI_PORT");
    bool slurm_pmi =
        strings_variable(env, "PMI_JOBID") && symbol_near(caller, "orte_init"); /* up to Open MPI 4 */
    if (job->library == OPEN_MPI && !pmix && !slurm_pmi)
        return "this program uses Open MPI, which does not understand its launcher, so each process would "
               "run alone as rank 0. Start it with `fabricctl exec mpirun` (Open MPI's own), or "
               "`srun --mpi=pmix`";
    if (job->library == MPICH && !pmi && !(pmix && symbol_near(caller, "PMIx_Init")))
        return "this program uses MPICH or Intel MPI, which does not understand its launcher, so each "
               "process would run alone as rank 0. Start it with `fabricctl run`, the library's own "
               "`mpiexec`, or `srun --mpi=pmi2`";
    return NULL;
}

/* Open MPI is recognized by a symbol of OPAL, its lower layer. Some calls come from there, and see no MPI
 * symbol. */
enum library job_library(const void *caller) {
    if (symbol_near(caller, "opal_progress")) return OPEN_MPI;
    return symbol_near(caller, "MPIR_Dup_fn") ? MPICH : OTHER_LIBRARY;
}

static int number_in(const char *variable) {
    const char *text = secure_getenv(variable);
    long number = text ? strtol(text, NULL, 10) : 0;
    return number > 0 && number < INTEL_SHARED_BITS ? (int)number : 0;
}

static bool is_enabled(const char *variable) {
    static const char *const YES[] = {"1", "yes", "on", "enable", "true"};
    const char *text = secure_getenv(variable);
    for (size_t i = 0; text && i < sizeof YES / sizeof *YES; i++)
        if (!strcasecmp(text, YES[i])) return true;
    return false;
}

/* Intel MPI does not tell a provider the format of its tags, so this reads the variables that set it. */
static int intel_tag_bits(long ranks) {
    int tag_bits = number_in("MPIR_CVAR_CH4_OFI_TAG_BITS"),
        rank_bits = number_in("MPIR_CVAR_CH4_OFI_RANK_BITS");
    if (!tag_bits && !rank_bits && is_enabled("I_MPI_OFI_TAG_DYNAMIC"))
        for (rank_bits = 1; ranks >> rank_bits;) rank_bits++;
    if (!tag_bits) tag_bits = rank_bits ? INTEL_SHARED_BITS - rank_bits : INTEL_SHARED_BITS / 2;
    return tag_bits < 32 ? tag_bits : 32;
}

static void find_tag_layout(struct job *job, uint64_t tag_format) {
    if (job->intel) {
        job->tag_bits = intel_tag_bits(job->size);
        job->ack_bit = INTEL_ACK_BIT;
        return;
    }
    while (job->tag_bits < 31 && tag_format >> job->tag_bits & 1) job->tag_bits++;
    job->ack_bit = job->tag_bits + (job->tag_bits == 31 ? 20 : 16);
}

const char *job_find(struct job *job, const void *caller, uint64_t tag_format) {
    *job = (struct job){.library = job_library(caller),
                        .intel = symbol_near(caller, "I_MPI_Check_image_status")};
    /* Read the environment as it was at exec. When Open MPI finds no launcher, it sets a launcher's variables
     * itself. */
    struct strings env = strings_read("/proc/self/environ");
    struct rank_info rank_info;
    rank_info_find(&rank_info, env, true);
    job->rank = rank_info.rank;
    job->size = rank_info.size;
    choose_name(job, rank_info.job, env);
    find_tag_layout(job, tag_format);
    const char *problem =
        rank_info.of_mpi && (rank_info.size > 1 || rank_info.rank) ? check_launcher(job, env, caller) : NULL;
    free(env.text);
    return problem;
}

void job_digest_name(struct job *job, uint64_t salt) {
    (void)snprintf(job->name, sizeof job->name, "%06" PRIx32, digest(job->name, salt));
}

/* The layouts of a tag, from the lowest bit up:
 *
 * - MPICH: the MPI tag, a context id, and a bit for the answer to a synchronous send. In the context id, bit
 *   0 marks a collective, and the communicator's number starts at bit 4.
 * - Open MPI: a signed MPI tag that is negative in a collective, two bits for synchronous sends, and the
 *   communicator's number. */
struct mpi_tag job_read_tag(const struct job *job, uint64_t tag, uint64_t ignore) {
    struct mpi_tag meaning = {.context = 1, .tag = ignore ? -1 : (int64_t)(tag & INT64_MAX)};
    uint64_t communicator = 0;
    if (job->library == OTHER_LIBRARY) return meaning;
    if (job->library == MPICH) {
        uint64_t above = tag >> job->tag_bits;
        meaning.tag = (int64_t)(tag - (above << job->tag_bits));
        meaning.collective = above & 1;
        communicator = (above & 0xFFFF) >> 4;
        meaning.acknowledgement = tag >> job->ack_bit & 1;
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
