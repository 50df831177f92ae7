/* Lets the ranks of a job read each other's memory where Yama allows that only to a process's ancestors. */
#pragma once

/* Name this rank's launcher as its ptracer, which admits the launcher's descendants and nobody else. It does
 * nothing unless `ptrace_scope` is 1 and a known launcher started this process as one of several ranks. */
void launcher_admit_ranks(void);
