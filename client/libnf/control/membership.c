#include "control/membership.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const BATCH[BATCH_VARIABLES] = {
    "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "PBS_JOBID", "LSB_JOBID"};

/* Cut short to fit. Returns the length. Bytes that are not UTF-8 would make the whole request invalid. */
static size_t copy_printable(char *to, size_t room, const char *text) {
    size_t length = 0;
    for (; text && text[length] && length + 1 < room; length++)
        to[length] = (char)(text[length] >= ' ' && text[length] <= '~' ? text[length] : '?');
    to[length] = 0;
    return length;
}

static void find_command(struct membership *membership) {
    struct strings words = strings_read("/proc/self/cmdline");
    size_t at = 0;
    for (; at < words.size && at + 1 < MAX_COMMAND && membership->words < MAX_COMMAND_WORDS;
         membership->words++)
        at += copy_printable(membership->command + at, MAX_COMMAND - at, words.text + at) + 1;
    free(words.text);
}

void membership_find(struct membership *membership, const char *job, int64_t size) {
    struct rank_info info;
    if (!*job) {
        rank_info_find(&info, (struct strings){0}, false);
        job = info.job;
        size = info.alone ? 0 : info.size;
    }
    *membership = (struct membership){.size = size};
    copy_printable(membership->job, sizeof membership->job, job);
    for (int i = 0; i < BATCH_VARIABLES; i++)
        copy_printable(membership->batch[i], sizeof membership->batch[i], secure_getenv(BATCH[i]));
    find_command(membership);
}

void membership_pack(struct packer *out, const struct membership *membership) {
    pack_map(out, 4);
    pack_text(pack_key(out, "name"), membership->job);
    pack_integer(pack_key(out, "size"), membership->size);
    pack_map(pack_key(out, "batch"), BATCH_VARIABLES);
    for (int i = 0; i < BATCH_VARIABLES; i++) pack_text(pack_key(out, BATCH[i]), membership->batch[i]);
    pack_array(pack_key(out, "command"), membership->words);
    const char *word = membership->command;
    for (uint32_t i = 0; i < membership->words; i++, word += strlen(word) + 1) pack_text(out, word);
}
