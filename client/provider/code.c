#include "code.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MAX_SYMBOL = 200, MAX_BUILD_ID = 64 };

/* Bits of an entry in /proc/self/pagemap. */
#define PRESENT (UINT64_C(1) << 63)
#define SWAPPED (UINT64_C(1) << 62)
#define OF_FILE (UINT64_C(1) << 61)
#define UNREADABLE (PRESENT | SWAPPED)

struct search {
    uintptr_t address;
    struct binary binary;
};

static size_t rounded_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static void find_build_id(struct binary *binary, const ElfW(Phdr) * notes) {
    const char *start = (const char *)(binary->base + notes->p_vaddr); // NOLINT(*-no-int-to-ptr)
    size_t unit = notes->p_align == 8 ? 8 : 4;
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= notes->p_memsz;) {
        const ElfW(Nhdr) *note = (const void *)(start + at);
        size_t content = rounded_up(at + sizeof *note + note->n_namesz, unit);
        at = rounded_up(content + note->n_descsz, unit);
        if (at <= notes->p_memsz && note->n_type == NT_GNU_BUILD_ID && note->n_namesz == sizeof "GNU" &&
            !memcmp(note + 1, "GNU", sizeof "GNU") && note->n_descsz <= MAX_BUILD_ID) {
            binary->build_id = start + content;
            binary->build_id_size = note->n_descsz;
        }
    }
}

static int examine(struct dl_phdr_info *object, size_t size, void *argument) {
    (void)size;
    struct search *search = argument;
    const ElfW(Phdr) *first = object->dlpi_phdr, *end = first + object->dlpi_phnum, *segment = first;
    uintptr_t offset = search->address - object->dlpi_addr;
    while (segment < end && (segment->p_type != PT_LOAD || offset - segment->p_vaddr >= segment->p_memsz))
        segment++;
    if (segment == end) return 0;
    search->binary = (struct binary){.path = object->dlpi_name, .found = true, .base = object->dlpi_addr};
    for (segment = first; segment < end; segment++)
        if (segment->p_type == PT_NOTE) find_build_id(&search->binary, segment);
    return 1;
}

struct binary code_binary(const void *address) {
    struct search search = {(uintptr_t)address, {.path = ""}};
    dl_iterate_phdr(examine, &search);
    return search.binary;
}

#ifdef __x86_64__
static bool is_loaded(const char *start, size_t size) {
    return code_binary(start).found && code_binary(start + size - 1).found;
}

/* If the instruction is `opcode` followed by a 32-bit relative offset, returns the address that it refers to.
 * Otherwise returns NULL. */
static const char *operand_of(const char *instruction, const char *opcode) {
    int32_t distance;
    size_t length = strlen(opcode);
    if (!is_loaded(instruction, length + sizeof distance) || memcmp(instruction, opcode, length) != 0)
        return NULL;
    memcpy(&distance, instruction + length, sizeof distance);
    return instruction + length + sizeof distance + distance;
}

/* A call into another binary reads a slot of the global offset table, either directly (ff 15) or by calling
 * (e8) a PLT entry. JUMPS are the ways in which a PLT entry begins: plain, with endbr64, and with bnd too. */
const void *code_callee(const void *address) {
    static const char *const JUMPS[] = {"\xff\x25", "\xf3\x0f\x1e\xfa\xff\x25",
                                        "\xf3\x0f\x1e\xfa\xf2\xff\x25"};
    const char *end = address, *entry = operand_of(end - 5, "\xe8"), *slot = operand_of(end - 6, "\xff\x15");
    for (size_t i = 0; entry && !slot && i < sizeof JUMPS / sizeof *JUMPS; i++)
        slot = operand_of(entry, JUMPS[i]);
    const void *callee = NULL;
    if (slot && is_loaded(slot, sizeof callee)) memcpy(&callee, slot, sizeof callee);
    return callee;
}
#else
const void *code_callee(const void *address) {
    (void)address;
    return NULL;
}
#endif

/* A return address may already belong to the next line, or the next function. The byte before it is in the
 * call. */
static const char *call_before(const void *return_address) { return (const char *)return_address - 1; }

void code_pack_symbol(struct packer *out, const void *address) {
    Dl_info info;
    const char *name = dladdr(call_before(address), &info) && info.dli_sname ? info.dli_sname : "";
    pack_bytes(out, name, strnlen(name, MAX_SYMBOL));
}

static time_t started;
__attribute__((constructor)) static void note_start(void) { started = time(NULL); }

/* The file's size and modification time identify it if the linker wrote no build id. A library that has
 * changed since the process started may be a newer build than the loaded one, so its size is given as 0. */
static void pack_binary(struct packer *out, struct binary binary) {
    char path[PATH_MAX] = "";
    const char *name = binary.found && !*binary.path ? "/proc/self/exe" : binary.path;
    struct stat file = {0};
    if (stat(name, &file) || (name == binary.path && file.st_mtime > started)) file.st_size = 0;
    if (name != binary.path)
        (void)!readlink(name, path, sizeof path - 1);
    else if (*name == '/' || !realpath(name, path))
        strncpy(path, name, sizeof path - 1);
    pack_array(out, 4);
    pack_bytes(out, path, strlen(path));
    pack_bytes(out, binary.build_id, binary.build_id_size);
    pack_integer(out, file.st_size);
    pack_integer(out, file.st_mtime);
}

void code_pack_address(struct packer *out, const void *address) {
    struct binary binary = code_binary(call_before(address));
    pack_array(out, 3);
    pack_binary(out, binary);
    pack_integer(out, (int64_t)((uintptr_t)call_before(address) - binary.base));
    code_pack_symbol(out, address);
}

static uint64_t page_entry(const void *address) {
    uint64_t entry;
    int map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (map < 0) return UNREADABLE;
    off_t offset = (off_t)((uintptr_t)address / (uintptr_t)getpagesize() * sizeof entry);
    if (pread(map, &entry, sizeof entry, offset) != sizeof entry) entry = UNREADABLE;
    close(map);
    return entry;
}

bool code_is_unmapped(const void *address) { return !(page_entry(address) & (PRESENT | SWAPPED)); }

/* A page that was written to, as for a breakpoint, is no longer backed by its file. Unmapping it would lose
 * the change, so it is left alone. */
bool code_unmap(const void *address) {
    uintptr_t size = (uintptr_t)getpagesize();
    /* A raw system call, because an MPI library may intercept madvise(). */
    if ((page_entry(address) & (PRESENT | SWAPPED | OF_FILE)) == (PRESENT | OF_FILE))
        syscall(SYS_madvise, (uintptr_t)address / size * size, size, MADV_DONTNEED);
    return code_is_unmapped(address);
}
