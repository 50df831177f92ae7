/* What /proc says about a process: its environment, its command line and its parent. */
#pragma once

#include <stddef.h>

/* Strings one after another, each with its NUL, as /proc has an environment or a command line. */
struct strings {
    char *text;
    size_t size;
};

/* The caller frees `text`, which is NULL if the file cannot be read. */
struct strings strings_read(const char *path);
/* The same for a file in /proc/PID. */
struct strings strings_of_process(long pid, const char *file);
/* The value of a variable, or NULL if it is not set. With no `text`, this process's environment is
 * searched. */
const char *strings_variable(struct strings environment, const char *name);
/* Returns 0 if the parent is not known. */
long parent_of(long pid);
