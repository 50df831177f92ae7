#include "control/rank.h"
#include "base/constants.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#define DIGITS "0123456789"
#define JOB_AND_ROOT                                                                                         \
    "FABRIC_JOB (a name that no other job of yours has) and FABRIC_ROOT (the node of rank 0)."

static const uint32_t FIRST_SPECIAL_STEP = 0xFFFFFFF0; /* Slurm's batch and interactive steps start here */

size_t name_length(const char *text) {
    return strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz" DIGITS "._-");
}

/* One launcher's reading of the variables. */
struct search {
    struct strings env;
    const struct launcher *launcher;
    char job[1024]; /* as the launcher has it */
    struct rank_info info;
};

struct launcher {
    /* Called if the variable `rank` is set. Returns false, with nothing changed, if another launcher set
     * it. */
    bool (*read)(struct search *);
    const char *rank, *size;
    bool of_mpi;
};

static bool has(const struct search *s, const char *name) { return name && strings_variable(s->env, name); }

static const char *get_or(const struct search *s, const char *name, const char *otherwise) {
    return has(s, name) ? strings_variable(s->env, name) : otherwise;
}

static const char *get(const struct search *s, const char *name) { return get_or(s, name, ""); }
static bool same(const char *one, const char *other) { return !strcmp(one, other); }
static bool starts(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

/* -1 if it is not set to a whole number. */
static int64_t number(const struct search *s, const char *name) {
    const char *text = get(s, name);
    return *text && strlen(text) < 19 && !text[strspn(text, DIGITS)] ? strtoll(text, NULL, 10) : -1;
}

#define PRINT(array, ...) ((void)snprintf(array, sizeof(array), __VA_ARGS__))
#define COMPLAIN(s, ...) (*(s)->info.problem ? (void)0 : PRINT((s)->info.problem, __VA_ARGS__))

/* `rank` and `size` name variables. If the launcher has none for the size, the user must set FABRIC_SIZE. */
static void take_rank(struct search *s, const char *rank, const char *size) {
    if (!size && !has(s, "FABRIC_SIZE"))
        COMPLAIN(s,
                 "the launcher has set %s='%.40s', but does not say how many ranks there are. Start the job "
                 "with `fabricctl run`, or give every rank FABRIC_SIZE, " JOB_AND_ROOT,
                 rank, get(s, rank));
    if (!size) size = "FABRIC_SIZE";
    if (number(s, rank) >= 0) s->info.rank = number(s, rank);
    if (number(s, rank) >= 0 && number(s, rank) < number(s, size))
        s->info.size = number(s, size);
    else
        COMPLAIN(
            s,
            "%s='%.40s' and %s='%.40s' are no place in a job: both must be whole numbers, and ranks count "
            "from 0",
            rank, get(s, rank), size, get(s, size));
}

static void take_host(struct rank_info *info, const char *host, size_t length) {
    PRINT(info->root, "%.*s", (int)length, host);
    info->root_is_host = true;
}

/* The first name in a Slurm host list such as `rack[1-2]n[07,09-12],login`. */
static void take_first_host(struct rank_info *info, const char *hosts) {
    char host[MAX_HOST];
    size_t length = 0;
    for (bool ranged = false; *hosts && length < sizeof host && (ranged || *hosts != ','); hosts++) {
        if (ranged && !strchr(DIGITS, *hosts) && !(hosts = strchr(hosts, ']'))) break;
        if (*hosts == '[' || *hosts == ']')
            ranged = *hosts == '[';
        else
            host[length++] = *hosts;
    }
    take_host(info, length ? host : "", length);
}

static void take_slurm_host(struct search *s) {
    const char *hosts = get(s, "SLURM_STEP_NODELIST");
    if (!*hosts) hosts = get(s, "SLURM_JOB_NODELIST");
    take_first_host(&s->info, *hosts ? hosts : get(s, "SLURM_NODELIST"));
}

/* The launchers. */

static bool fabricctl(struct search *s) {
    take_rank(s, "FABRIC_RANK", "FABRIC_SIZE");
    return true;
}

static bool torch_without_master(struct search *s) {
    if (!has(s, "WORLD_SIZE")) return false;
    take_rank(s, "RANK", "WORLD_SIZE");
    return s->info.root_is_host = true;
}

static bool torchrun(struct search *s) {
    if (!has(s, "WORLD_SIZE") || !has(s, "MASTER_ADDR")) return false;
    take_rank(s, "RANK", "WORLD_SIZE");
    const char *master = get(s, "MASTER_ADDR");
    PRINT(s->job, "torch-%s-%s", master, get(s, "MASTER_PORT")); /* no two running jobs can share these */
    struct utsname host;
    bool here = starts(master, "127.") || same(master, "localhost") || same(master, "::1") ||
                (!uname(&host) && same(master, host.nodename));
    int64_t local = has(s, "LOCAL_WORLD_SIZE") ? number(s, "LOCAL_WORLD_SIZE") : here ? s->info.size : 1;
    s->info.spread = local != s->info.size;
    if (!same(get(s, "GROUP_RANK"), "0")) take_host(&s->info, master, strlen(master));
    return true;
}

static bool open_mpi(struct search *s) {
    take_rank(s, s->launcher->rank, s->launcher->size);
    PRINT(s->job, "%s", get(s, *get(s, "PMIX_NAMESPACE") ? "PMIX_NAMESPACE" : "OMPI_MCA_ess_base_jobid"));
    s->info.spread = number(s, "OMPI_COMM_WORLD_LOCAL_SIZE") != s->info.size;
    if (!s->info.spread) return true;
    /* Open MPI does not say where rank 0 is. Most often it is beside mpirun, and rank 0 checks that. */
    take_first_host(&s->info, get(s, "SLURM_JOB_NODELIST"));
    if (*s->info.root) return true;
    const char *host = strchr(s->job, '-'), *pid = strrchr(s->job, '-'); /* prterun-HOST-PID@1 */
    const char *uri = strstr(get(s, "OMPI_MCA_orte_hnp_uri"), "tcp://");
    if (host && pid > host + 1 && pid[1 + strspn(pid + 1, DIGITS)] == '@')
        take_host(&s->info, host + 1, (size_t)(pid - host - 1));
    else if (uri)
        take_host(&s->info, uri + strlen("tcp://"), strspn(uri + strlen("tcp://"), DIGITS "."));
    return true;
}

/* Hydra names no job, but the proxy on each host is told the `host:port` of the one mpiexec. */
static void find_mpiexec(char address[MAX_HOST]) {
    static const char OPTION[] = "\0--control-port";
    for (long pid = getppid(); pid > 0 && !*address; pid = parent_of(pid)) {
        struct strings words = strings_of_process(pid, "cmdline");
        bool proxy = words.text && strstr(words.text, "pmi_proxy");
        const char *option = proxy ? memmem(words.text, words.size, OPTION, sizeof OPTION) : NULL;
        if (option) (void)snprintf(address, MAX_HOST, "%s", option + sizeof OPTION);
        free(words.text);
    }
}

/* The mpiexec of MPICH and Intel MPI. Under Slurm, the tasks are its proxies, one on each host. */
static bool hydra(struct search *s) {
    if (!has(s, "MPI_LOCALNRANKS")) return false;
    take_rank(s, s->launcher->rank, s->launcher->size);
    char mpiexec[MAX_HOST] = "";
    find_mpiexec(mpiexec);
    s->info.spread = number(s, "MPI_LOCALNRANKS") != s->info.size;
    if (*mpiexec)
        PRINT(s->job, "hydra-%s", mpiexec);
    else if (has(s, "I_MPI_HYDRA_UUID")) /* Intel's proxies are not told that address */
        PRINT(s->job, "hydra-%s", get(s, "I_MPI_HYDRA_UUID"));
    else if (!s->info.spread)
        PRINT(s->job, "hydra-%d", getppid());
    else if (has(s, "SLURM_STEP_ID"))
        PRINT(s->job, "hydra-%s-%s", get(s, "SLURM_JOB_ID"), get(s, "SLURM_STEP_ID"));
    if (!s->info.spread) return true;
    take_slurm_host(s);
    const char *port = strrchr(mpiexec, ':');
    if (!*s->info.root && port) /* a guess, which rank 0 checks */
        take_host(&s->info, mpiexec, (size_t)(port - mpiexec));
    return true;
}

static bool slurm(struct search *s) {
    /* A batch script or an interactive shell has a task's variables, but no other task runs beside it. */
    const char *step = get(s, "SLURM_STEP_ID");
    if (*step ? (uint32_t)strtoll(step, NULL, 10) >= FIRST_SPECIAL_STEP
              : same(get(s, "ENVIRONMENT"), "BATCH"))
        return false;
    take_rank(s, "SLURM_PROCID", has(s, "SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS");
    PRINT(s->job, "slurm-%s-%s", get(s, "SLURM_JOB_ID"), step);
    s->info.spread =
        !same(get_or(s, "SLURM_STEP_NUM_NODES", "1"), "1") || !same(get_or(s, "SLURM_NODEID", "0"), "0");
    if (!same(get(s, "SLURM_NODEID"), "0")) take_slurm_host(s);
    return true;
}

/* srun's MPI plugins repeat its numbers under other launchers' names. */
static bool is_set_by_srun(const struct search *s) {
    const char *rank = s->launcher->rank, *size = s->launcher->size;
    struct search task = {.env = s->env};
    return has(s, "SLURM_PROCID") && slurm(&task) && !same(rank, "PMI_ID") &&
           number(s, rank) == task.info.rank && (!has(s, size) || number(s, size) == task.info.size) &&
           starts(get_or(s, "PMIX_NAMESPACE", "slurm"), "slurm");
}

/* A launcher that gives a rank and perhaps a size, but does not say where rank 0 runs. */
static bool other(struct search *s) {
    if (is_set_by_srun(s)) return false;
    take_rank(s, s->launcher->rank, has(s, s->launcher->size) ? s->launcher->size : NULL);
    PRINT(s->job, "%s", get(s, "PMIX_NAMESPACE"));
    return s->info.root_is_host = true;
}

/* Innermost first: torchrun and mpirun are often started by srun, and inherit its variables. */
static const struct launcher LAUNCHERS[] = {
    {fabricctl, "FABRIC_RANK", NULL, false},
    {torchrun, "RANK", NULL, false},
    {open_mpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", true},
    {hydra, "PMI_ID", NULL, true}, /* with -pmi-port, where any PMI_SIZE is an outer launcher's */
    {hydra, "PMI_RANK", "PMI_SIZE", true},
    {other, "PMI_RANK", "PMI_SIZE", true},
    {other, "PMI_ID", "PMI_SIZE", true},
    {other, "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", true},
    {other, "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", true},
    {other, "FLUX_TASK_RANK", "FLUX_JOB_SIZE", true},
    {other, "PMIX_RANK", NULL, true},
    {other, "PALS_RANKID", NULL, true},
    {other, "ALPS_APP_PE", NULL, true},
    {slurm, "SLURM_PROCID", NULL, true},
    {torch_without_master, "RANK", NULL, false},
    {0},
};

const char *rank_variable(size_t index) { return LAUNCHERS[index].rank; }

static bool find_launcher(struct search *s, bool only_mpi) {
    for (s->launcher = LAUNCHERS; s->launcher->read; s->launcher++)
        if ((s->launcher->of_mpi || !only_mpi) && has(s, s->launcher->rank) && s->launcher->read(s))
            return true;
    return false;
}

/* A name that is too long or has invalid characters is cut and cleaned, and its CRC-32 keeps it distinct from
 * other jobs' names. */
static void name_job(struct rank_info *info, const char *job) {
    uint32_t crc = UINT32_MAX;
    for (const char *at = job; *at; at++) {
        crc ^= (unsigned char)*at;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
    }
    if (!job[name_length(job)] && strlen(job) <= MAX_JOB_NAME)
        PRINT(info->job, "%.*s", MAX_JOB_NAME, job);
    else
        PRINT(info->job, "%.*s-%08" PRIx32, MAX_JOB_NAME - 9, job, ~crc);
    for (char *at = info->job; *(at += name_length(at));) *at = '-';
}

void rank_info_find(struct rank_info *info, struct strings environment, bool for_mpi) {
    struct search search = {.env = environment}, *s = &search;
    bool launched = (for_mpi && find_launcher(s, true)) || find_launcher(s, false);
    const char *job = get(s, "FABRIC_JOB"), *root = get(s, "FABRIC_ROOT");
    name_job(&s->info, *job ? job : s->job);
    if (launched && *root) {
        PRINT(s->info.root, "%s", root);
        s->info.root_is_host = false;
        if (root[name_length(root)] || strlen(root) > MAX_NAME)
            COMPLAIN(s,
                     "bad node name in FABRIC_ROOT '%.200s': use 1 to %d of A-Z, a-z, 0-9, '.', '_' and '-'",
                     root, MAX_NAME);
    }
    if (!launched) s->info.size = 1;
    bool lacking = !launched || !*s->info.job || (s->info.root_is_host && !*s->info.root);
    if (lacking && s->info.size != 1)
        COMPLAIN(s, "this launcher does not say which job this is and where its rank 0 runs. Give every "
                    "rank " JOB_AND_ROOT);
    s->info.alone = lacking && s->info.size == 1;
    s->info.of_mpi = s->launcher->of_mpi;
    *info = s->info;
}
