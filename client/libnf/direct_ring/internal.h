/* What the files of this layer share. */
#pragma once

#include "direct_ring/direct_ring.h"

/* Send the daemon a record about this ring. */
void direct_ring_notify(struct session *s, const struct direct_ring *direct, enum record_kind kind,
                        int flags);
/* Move the ring to the back of the list that progress polls, or take it off that list. */
void direct_ring_watch(struct session *s, struct direct_ring *direct, bool on);
/* Start a new epoch. Fails until the reader has drained the old one, or if the daemon's ring is full. */
bool direct_ring_start_epoch(struct session *s, struct direct_ring *direct);
