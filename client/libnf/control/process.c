#include "control/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct strings strings_read(const char *path) {
    struct strings found = {0};
    FILE *in = fopen(path, "re"), *out = in ? open_memstream(&found.text, &found.size) : NULL;
    for (int byte; out && (byte = getc(in)) != EOF;) (void)putc(byte, out);
    if (out) (void)fclose(out);
    if (in) (void)fclose(in);
    return found;
}

struct strings strings_of_process(long pid, const char *file) {
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/%ld/%s", pid, file);
    return strings_read(path);
}

const char *strings_variable(struct strings environment, const char *name) {
    if (!environment.text) return secure_getenv(name);
    size_t length = strlen(name);
    for (size_t at = 0; at < environment.size; at += strlen(environment.text + at) + 1)
        if (!strncmp(environment.text + at, name, length) && environment.text[at + length] == '=')
            return environment.text + at + length + 1;
    return NULL;
}

long parent_of(long pid) {
    struct strings status = strings_of_process(pid, "status");
    const char *line = status.text ? strstr(status.text, "\nPPid:") : NULL;
    long parent = line ? strtol(line + strlen("\nPPid:"), NULL, 10) : 0;
    free(status.text);
    return parent;
}
