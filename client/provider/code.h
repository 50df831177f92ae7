/* The code that this process has loaded: which file an address lies in, and whether its page has been
 * used. */
#pragma once

#include "base/msgpack.h"

struct binary {
    const char *path; /* "" for the program itself, and for an address that lies in no file */
    bool found;
    uintptr_t base;
    const void *build_id;
    size_t build_id_size;
};

struct binary code_binary(const void *address);

/* Given a return address, finds the function in another binary that was called there. Returns NULL if the
 * callee is unknown, as for a call through a variable, or on any processor but x86-64. */
const void *code_callee(const void *address);

/* Both take a return address, and both take the dynamic loader's lock. `code_pack_address` packs the Address
 * of fabric_core/waits.py. `code_pack_symbol` packs only the name of the enclosing exported function, if
 * any. */
void code_pack_address(struct packer *out, const void *address);
void code_pack_symbol(struct packer *out, const void *address);

/* Takes the address's page out of the page table, if the kernel will put the same bytes back on first use.
 * Returns whether the page is now unmapped. */
bool code_unmap(const void *address);
bool code_is_unmapped(const void *address);
