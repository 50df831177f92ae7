/* A peer that writes packets and chunks which are nearly right, plain or sealed, and a daemon that does the
 * same with its records about them. The sanitizers judge; every request must come back, once; no forged byte
 * may be delivered; and no descriptor may be left. Arguments: the first seed, and how many. */
#include "program.h"
#include "state/state.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ARENA = 1 << 20, REGION = 1 << 18, SLOTS = 12, RAILS = 3, OFFERS = 4, OUTPUT = 4 << 20 };
enum { HONEST = 0x11 }; /* every byte of a payload. A forger's flipped bit makes another */

static const int64_t SIZES[] = {0, 1, 8, 300, 5000, MAX_INLINE, MAX_PACKET, MAX_PACKET + 9000};
static char region[REGION], noise[REGION];
static nf_request *slots[SLOTS];
static int64_t clock_now, odds;
static struct {
    int64_t short_messages, large_messages, large_sends, forgeries, replays, offers_again;
} reached;

/* The far end of one link. */
struct wire {
    int socket;
    struct cipher *sealer;
    int64_t start, end; /* of `output`, that the socket has yet to take */
    int64_t taken;      /* what the last ack said */
    int64_t held, hold; /* the bytes from `held` on are kept back for `hold` more turns */
    char output[OUTPUT];
};

/* The peer and both daemons. */
static struct wire wires[RAILS];
static struct far {
    struct ring completions, submissions;
    int lender, logs, count;
    bool sealed, forges, lent;
    struct log_header *log; /* the client's, which tells the peer all that its packets would */
    int64_t number, tickets, next;
    struct offer {
        int64_t id, size, sent;
    } offers[OFFERS];
} far;

static int64_t wild(int64_t usual) {
    if (below(odds)) return usual;
    return below(2) ? (int64_t)((uint64_t)usual + (uint64_t)below(17) - 8)
                    : (int64_t)(hash_mix(chance_state) >> below(64));
}

/* The program. */

static void dispose(nf_endpoint *ep __attribute__((unused)), nf_request *request) {
    CHECK(slots[(intptr_t)request->user] == request);
    bool large = request->size > MAX_INLINE;
    if (request->kind == NF_RECEIVE && request->status == NF_OK) {
        ++*(large ? &reached.large_messages : &reached.short_messages);
        if (far.forges && request->buffer != region) /* which several requests share */
            CHECK(!request->size || !memcmp(request->buffer, noise, (size_t)request->size));
    }
    reached.large_sends += request->kind == NF_SEND && request->status == NF_OK && large;
    if (request->buffer != region) free(request->buffer);
    slots[(intptr_t)request->user] = NULL;
    free(request);
}

static int64_t capacity(bool matches) { return SIZES[matches && below(2) ? 7 : below(8)]; }

static void start(nf_endpoint *ep, intptr_t slot) {
    nf_contact *peer = nf_contact_at(ep, "b/y");
    nf_request *request = peer ? calloc(1, sizeof *request) : NULL;
    if (!request) return;
    request->kind = below(10) ? below(3) > 0 : below(30) ? below(NF_CLOSE) : NF_CLOSE;
    request->user = (void *)slot;
    request->flags = below(4) ? 0 : (unsigned)below(32) & (NF_SYNCHRONOUS | NF_TIMED | NF_ABORT);
    fill_in(request, peer, capacity, region);
    slots[slot] = request;
    if (nf_start(ep, request)) dispose(ep, request);
}

static void call_without_request(nf_endpoint *ep) {
    nf_contact *peer = nf_contact_at(ep, "b/y");
    char small[300];
    struct nf_room room = {small, sizeof small, 0};
    if (peer && below(2))
        nf_inject(ep, peer, 0, 0, noise, SIZES[below(6)]);
    else if (peer)
        nf_take(ep, &(struct nf_envelope){.source = peer, .tag = -1}, &room);
}

/* The peer. */

/* Append a record of the stream: a packet, or a chunk, which has no length unless it is sealed. */
static void emit(struct wire *wire, const char *data, int64_t size, bool is_chunk) {
    char *out = wire->output + wire->end;
    int64_t length = wild(size), prefix = is_chunk ? 0 : RECORD_PREFIX;
    if (wire->sealer) {
        size = record_seal(wire->sealer, out, &(struct iovec){(char *)data, (size_t)size}, 1);
        if (!below(odds)) memcpy(out, &(int64_t){length + CIPHER_TAG}, RECORD_PREFIX);
    } else {
        memcpy(out, &length, (size_t)prefix);
        memcpy(out + prefix, data, (size_t)size);
        size += prefix;
    }
    if (size && !below(far.forges ? 20 : odds)) out[below(2) ? below(size) : below(min(size, 96))] ^= 4;
    wire->end += size;
}

/* The peer's next SEND or OFFER, or at times the last one again. */
static struct record next_envelope(void) {
    far.number += below(20) || far.forges;
    for (struct offer *offer = far.offers; offer < far.offers + OFFERS; offer++)
        if (offer->id >> SLOT_BITS >= far.number) *offer = (struct offer){0}; /* it never arrived */
    struct record record = {.kind = R_SEND, .handle = wild(far.number), .tag = below(2)};
    if (below(3)) {
        record.length = (uint32_t)SIZES[below(6)];
        return record;
    }
    record.kind = R_OFFER;
    record.message = wild(far.number << SLOT_BITS | (far.number & (PAIR_OFFERS - 1)));
    record.size = SIZES[below(8)];
    far.offers[far.next++ % OFFERS] = (struct offer){record.message, record.size, 0};
    record.size = wild(record.size);
    return record;
}

static void tell(struct record record, const void *payload) {
    record.handle = wild(1);
    ring_write(&far.completions, &record, payload);
}

static const nf_request *any_send(void) {
    const nf_request *request = slots[below(SLOTS)];
    for (int tries = SLOTS; tries && !(request && request->offer); tries--) request = slots[below(SLOTS)];
    return request && request->offer ? request : NULL;
}

/* The client's end of a link, from which an honest peer's acks can be read off. */
static const struct direct_link *near_end(int rail) {
    const nf_request *send = any_send();
    const struct pair *pair = send ? send->life->pair : NULL;
    return pair && rail < pair->count ? &pair->links[rail] : NULL;
}

static bool is_accepted(const struct offer *offer) {
    for (int slot = 0; slot < SLOTS; slot++) {
        const struct message *message = slots[slot] ? slots[slot]->message : NULL;
        if (message && offer->id && message->number == offer->id)
            return offer->sent < offer->size || !offer->size;
    }
    return false;
}

static void write_packet(int rail) {
    static char packet[sizeof(struct acks) + 3 * (MAX_INLINE + sizeof(struct record))];
    struct wire *wire = &wires[rail];
    if (wire->end > OUTPUT / 2 || wire->hold) return;
    const struct direct_link *link = near_end(rail);
    int64_t size = sizeof(struct acks), chunk = 0;
    bool strays = false;
    if (link && below(2)) wire->taken = link->gauge.written;
    struct acks acks = {wild(wire->taken), wild(link ? below(link->pair->logged + 1) : 0),
                        wild(link ? link->pair->spent : 0)};
    memcpy(packet, &acks, sizeof acks);
    for (int64_t left = below(4); left && size < MAX_INLINE - 200; left--) {
        const nf_request *send = any_send();
        struct offer *offer = &far.offers[below(OFFERS)];
        struct record record;
        if (far.count > 1 && !far.forges && size == sizeof acks &&
            !below(40)) { /* a chunk beyond the end of an offer that is yet to come */
            int64_t next = far.number + 1;
            chunk = SIZES[6];
            record = (struct record){.kind = R_PART,
                                     .message = next << SLOT_BITS | (next & (PAIR_OFFERS - 1)),
                                     .size = chunk,
                                     .offset = REGION};
            left = 1;
            strays = true;
        } else if (is_accepted(offer) || !below(odds)) {
            chunk = min(offer->size - offer->sent, SIZES[4 + below(3)]);
            record = (struct record){
                .kind = R_PART, .message = wild(offer->id), .size = wild(chunk), .offset = wild(offer->sent)};
            offer->sent += chunk;
            left = below(odds) ? 1 : left;
        } else if (send && below(2)) {
            record = (struct record){.kind = below(8) ? R_ACCEPT : R_DECLINE, .message = wild(send->offer)};
        } else {
            record = next_envelope();
            record.flags = below(10) ? 0 : F_MARKED;
            if (record.flags) tell((struct record){.kind = R_MARK, .message = wild(far.number)}, NULL);
        }
        record_encode(packet + size, &record, noise);
        int64_t word;
        memcpy(&word, packet + size, sizeof word);
        memcpy(packet + size, &(int64_t){wild(word)}, sizeof word);
        size += footprint(&record);
    }
    emit(wire, packet, size, false);
    if (strays) {
        wire->held = wire->end;
        wire->hold = 30;
    }
    if (chunk) emit(wire, noise, chunk, true);
}

/* The network takes bytes in pieces of any size, and what the client writes goes nowhere. */
static void move_bytes(struct wire *wire) {
    static char sink[REGION];
    wire->hold -= wire->hold > 0;
    int64_t most = (wire->hold ? wire->held : wire->end) - wire->start;
    int64_t size = below(3) ? most : below(min(most, 200) + 1);
    int64_t sent = send(wire->socket, wire->output + wire->start, (size_t)size, MSG_NOSIGNAL);
    if (sent > 0 && (wire->start += sent) == wire->end) wire->start = wire->end = 0;
    if (below(3)) recv(wire->socket, sink, sizeof sink, 0);
}

/* The daemon. */

static void hang_up(void) {
    for (; far.count; far.count--) {
        close(wires[far.count - 1].socket);
        cipher_free(wires[far.count - 1].sealer);
    }
}

static void lend(void) {
    hang_up();
    int percent = failing_percent, fds[1 + RAILS] = {far.logs};
    struct terms terms[RAILS] = {0};
    failing_percent = 0;
    far.count = 1 + (int)below(RAILS);
    for (int rail = 0; rail < far.count; rail++) {
        int ends[2];
        CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
        terms[rail] = (struct terms){below(1000), far.sealed, {1}, {(uint8_t)below(256), (uint8_t)rail}};
        struct wire *wire = &wires[rail];
        wire->socket = ends[0];
        wire->start = wire->end = wire->taken = wire->hold = 0;
        wire->sealer = far.sealed ? cipher_new(terms[rail].receiving, CIPHER_LIFETIME) : NULL;
        CHECK(!far.sealed || wire->sealer);
        fds[1 + rail] = ends[1];
    }
    failing_percent = percent;
    size_t length = sizeof *fds * (size_t)(far.count + (below(odds) > 0));
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fds)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){terms, sizeof *terms * (size_t)far.count},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = CMSG_SPACE(length)};
    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){CMSG_LEN(length), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), fds, length);
    sendmsg(far.lender, &message, 0);
    for (int rail = 0; rail < far.count; rail++) close(fds[1 + rail]);
    tell((struct record){.kind = R_LINKS, .shared_offset = wild(0)}, NULL);
    far.lent = true;
}

/* Hand on the rest of a large message, as the daemons do once its links are gone. */
static void offer_again(struct offer *offer) {
    int64_t base = below(2) || far.forges ? 0 : offer->sent, rest = offer->size - base;
    int64_t ticket = ++far.tickets, offset = ARENA - REGION;
    bool accepted = is_accepted(offer);
    tell((struct record){.kind = R_OFFER,
                         .flags = F_AGAIN,
                         .context = wild(base),
                         .tag = wild(offer->id),
                         .message = ticket,
                         .size = wild(rest)},
         NULL);
    *offer = (struct offer){0};
    if (!accepted) return;
    tell((struct record){.kind = R_DRAIN, .message = ticket, .size = wild(rest), .shared_offset = offset},
         NULL);
    tell((struct record){.kind = below(4) ? R_RECEIVED : R_WITHDRAW, .message = ticket}, NULL);
}

static void write_record(void) {
    const nf_request *send = any_send();
    struct offer *offer = &far.offers[below(OFFERS)];
    int64_t receipts[1 + PAIR_OFFERS] = {wild(0)};
    if (send) receipts[1 + slot_of(send->offer)] = wild(send->offer);
    switch (below(below(8) ? 4 : 8)) {
    case 0:
    case 1: {
        if (far.log->arrived != far.number && far.lent && below(odds)) break;
        far.number = far.log->arrived;
        struct record record = next_envelope();
        if (record.kind == R_SEND) record.message = (int64_t)((uint64_t)record.handle << SLOT_BITS);
        record.flags = record.kind == R_OFFER ? F_AGAIN : 0;
        record.kind = R_REPLAY;
        tell(record, noise);
        reached.replays++;
        break;
    }
    case 2:
        if (!send) break;
        tell((struct record){.kind = below(2) ? R_FILL : R_SENT,
                             .message = send->id.key,
                             .size = wild(min(send->size - send->base, 8)),
                             .shared_offset = ARENA / 2 + RING_SIZE / 2},
             NULL);
        break;
    case 3:
        if (!far.lent || !below(10)) offer_again(offer);
        break;
    case 4: tell((struct record){.kind = R_RETRACT, .message = wild(offer->id)}, NULL); break;
    case 5: tell((struct record){.kind = R_UNLINK}, NULL); break;
    case 6:
        tell((struct record){.kind = R_REPLAYED,
                             .flags = below(2) ? 0 : F_FAILED,
                             .length = (uint32_t)min(wild(sizeof receipts) & 0xFFFF, sizeof receipts)},
             receipts);
        break;
    default:
        if (!below(4)) tell((struct record){.kind = below(2) ? R_ENDED : R_LINKS}, NULL);
    }
}

static void read_records(void) {
    struct record record;
    while (ring_ready(&far.submissions)) {
        CHECK(ring_peek(&far.submissions, &record));
        far.submissions.position += footprint(&record);
        reached.offers_again += record.kind == R_OFFER && record.flags & F_AGAIN;
        if (record.kind != R_UNLINK) continue;
        reached.forgeries += !!(record.flags & F_FAILED);
        far.lent = false;
        far.number = far.log->arrived;
        hang_up();
    }
    ring_release(&far.submissions);
}

/* A run. */

static nf_endpoint *begin(char *arena, int lender) {
    struct arena_header *header = memset(arena, 0, sizeof *header);
    header->magic = ARENA_MAGIC;
    memset(arena + ARENA - REGION, HONEST, REGION);
    far.completions = (struct ring){&header->completions, arena + COMPLETION_RING, RING_SIZE, 0, 0};
    far.submissions = (struct ring){&header->submissions, arena + SUBMISSION_RING, RING_SIZE, 0, 0};
    CHECK((far.logs = memfd_create("logs", 0)) >= 0 && !ftruncate(far.logs, LOG_SLOT));
    CHECK((far.log = mmap(NULL, LOG_HEADER, PROT_READ, MAP_SHARED, far.logs, 0)) != MAP_FAILED);
    struct nf_config config = {.arena = arena,
                               .arena_size = ARENA,
                               .eager_limit = SIZES[3 + below(3)],
                               .own = -1,
                               .daemon = -1,
                               .thread = -1,
                               .notify = -1,
                               .clock = &clock_now,
                               .lender = lender,
                               .link_after = 1};
    nf_endpoint *ep = nf_open(&config);
    CHECK(ep && nf_region(ep, 1, region, REGION));
    ring_write(&far.completions, &(struct record){.kind = R_BOUND, .length = 3, .handle = 1}, "b/y");
    return ep;
}

/* It would seal its first record with the nonce of its parent's next. */
static void check_that_a_child_writes_nothing(nf_endpoint *ep) {
    char byte;
    lend();
    write_packet(0);
    for (int round = 0; round < 20; round++) {
        move_bytes(wires);
        nf_poll(ep);
    }
    while (recv(wires->socket, region, REGION, 0) > 0) continue;
    pid_t child = fork();
    if (!child) _exit(!nf_inject(ep, nf_contact_at(ep, "b/y"), 0, 0, noise, 8));
    int status;
    CHECK(waitpid(child, &status, 0) == child && !status && recv(wires->socket, &byte, 1, 0) < 0);
    CHECK(nf_inject(ep, nf_contact_at(ep, "b/y"), 0, 0, noise, 8) && recv(wires->socket, &byte, 1, 0) == 1);
}

static void play(nf_endpoint *ep) {
    for (int step = 0; step < 300; step++) {
        intptr_t slot = below(SLOTS);
        clock_now += below(2000);
        if (!far.lent && !below(5)) lend();
        if (far.count && below(2)) write_packet(below(2) ? 0 : (int)below(far.count));
        if (!below(5)) write_record();
        if (!below(10)) call_without_request(ep);
        if (!slots[slot])
            start(ep, slot);
        else if (!below(10))
            nf_cancel(ep, slots[slot], below(2));
        for (int rail = 0; rail < far.count; rail++) move_bytes(&wires[rail]);
        if (!below(300)) hang_up();
        if (below(3)) nf_poll(ep);
        reap(ep);
        read_records();
    }
}

/* A forger's run is honest but for flipped bits, so that whatever is delivered must be right. */
static void attempt(char *arena, void (*run)(nf_endpoint *), bool forges, int percent) {
    int ends[2];
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends));
    far = (struct far){.lender = ends[0], .sealed = forges || below(2), .forges = forges};
    odds = forges || run != play ? INT64_MAX : below(2) ? 100 : 1000;
    nf_endpoint *ep = begin(arena, ends[1]);
    failing_percent = percent;
    run(ep);
    finish(ep, slots, SLOTS);
    hang_up();
    CHECK(!munmap(far.log, LOG_HEADER) && !close(far.logs) && !close(ends[0]) && !close(ends[1]));
}

static int open_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < 100; fd++) count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

int main(int count, char **arguments) {
    CHECK(count == 3 && !cipher_load());
    char *arena = aligned_alloc(4096, ARENA);
    int descriptors = open_descriptors();
    memset(noise, HONEST, sizeof noise);
    attempt(arena, check_that_a_child_writes_nothing, false, 0);
    for (int64_t first = atoll(arguments[1]), seed = first; seed < first + atoll(arguments[2]); seed++) {
        chance_state = (uint64_t)seed << 32;
        clock_now = 0;
        attempt(arena, play, seed % 4 == 0, seed % 3 ? 0 : 5);
        CHECK(open_descriptors() == descriptors);
    }
    free(arena);
    /* Or it stays too shallow. */
    CHECK(reached.short_messages && reached.large_messages && reached.large_sends);
    CHECK(reached.forgeries && reached.replays && reached.offers_again);
}
