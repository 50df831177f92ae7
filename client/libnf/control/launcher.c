#include "control/launcher.h"
#include "control/rank.h"

#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* Prefixes of the names of programs whose descendants all belong to one job. A shell, a terminal or init may
 * start ranks too, but naming one of those would open the rank to whatever else the user runs there. */
// clang-format off
static const char *const LAUNCHERS[] = {
    "fabricctl", "slurmstepd",
    "hydra_pmi_proxy", "pmi_proxy",                              /* MPICH and Intel MPI */
    "mpirun", "mpiexec", "prterun", "prted", "orterun", "orted", /* Open MPI */
    "torchrun", "torch.distributed.run", "torch.distributed.launch", NULL,
};
// clang-format on

static bool starts(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

/* The name of the program in a command line, or for Python that of its script or module. */
static const char *program_of(struct strings words) {
    for (size_t at = 0; at < words.size; at += strlen(words.text + at) + 1) {
        const char *word = words.text + at, *slash = strrchr(word, '/'), *name = slash ? slash + 1 : word;
        if (!strcmp(word, "-c")) break;
        if (at ? *word != '-' : !starts(name, "python")) return name;
    }
    return "";
}

static bool is_launcher(long pid) {
    struct strings words = strings_of_process(pid, "cmdline");
    const char *const *name = LAUNCHERS, *program = program_of(words);
    while (*name && !starts(program, *name)) name++;
    free(words.text);
    return *name;
}

/* Whether the process started with a rank's variables: as the rank itself, or as a wrapper such as a
 * script. */
static bool is_of_a_rank(long pid) {
    struct strings environment = strings_of_process(pid, "environ");
    struct rank_info info = {0};
    if (environment.text) rank_info_find(&info, environment, false);
    free(environment.text);
    return info.size > 1;
}

void launcher_admit_ranks(void) {
    struct strings scope = strings_read("/proc/sys/kernel/yama/ptrace_scope");
    bool restricted = scope.text && *scope.text == '1';
    free(scope.text);
    for (long pid = getpid(); restricted && is_of_a_rank(pid) && (pid = parent_of(pid)) > 1;)
        if (is_launcher(pid)) {
            prctl(PR_SET_PTRACER, pid, 0, 0, 0); /* if it fails, large messages go through the daemon */
            return;
        }
}
