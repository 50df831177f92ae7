/* Addresses as libfabric passes them: a port's `node/name` and an endpoint's number, in a fixed size. */
#pragma once

#include "control/attachment.h"

enum {
    ADDRESS_SIZE = 56,              /* bytes. NCCL's plug-in has no room for more */
    MAX_ADDRESS = 2 * MAX_NAME + 1, /* the longest `node/name` */
};

/* The source address that fi_getinfo returns, which leaves the choice to the provider. */
extern const char ANY_ADDRESS[ADDRESS_SIZE];

/* Whether the text fits an address without being packed. */
bool address_is_plain(const char *text);
/* Encodes `node/name` and an endpoint's number, and writes at most `room` bytes of the address. */
void address_write(const char *text, int64_t number, void *address, size_t room);
/* Decodes `node/name` into `text`. Returns the endpoint's number, or -1 if the address is not this
 * provider's. */
int64_t address_read(const void *address, char text[MAX_ADDRESS + 1]);
/* If the node in `text` is a digest, asks the daemon for the node's name and substitutes it. `control` must
 * start out zeroed, and caches the daemon's answer. Returns false if the daemon knows no such node. */
bool address_resolve(char text[MAX_ADDRESS + 1], struct control *control);
