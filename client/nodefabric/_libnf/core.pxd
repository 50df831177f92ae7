cimport cython
from libc.stdint cimport int64_t

from fabric_core.native.memory cimport Memory

cdef extern from "base/headroom.h" nogil:
    bint nf_has_headroom "has_headroom"()

cdef extern from "nf.h" nogil:
    ctypedef bint bool
    const int64_t NF_NEVER
    # libnf's own header documents the declarations in this block.
    ctypedef struct nf_endpoint
    ctypedef struct nf_contact:
        const char* address
        void* user
        bint has_lived, died
    enum nf_kind: NF_SEND, NF_RECEIVE, NF_PROBE, NF_CLAIM, NF_REACH, NF_WATCH, NF_FLUSH, NF_SYNC, NF_CLOSE, NF_CUSTOM, NF_COLLECTIVE, NF_RETIRE
    enum nf_action: NF_DO_SEND, NF_DO_RECEIVE, NF_DO_WAIT, NF_DO_COPY, NF_DO_REDUCE, NF_DO_NOTE, NF_DO_EXPECT
    enum: NF_OFFSET_BITS
    enum: NF_CANCELLING
    enum: NF_OK, NF_CANCELLED, NF_LOST, NF_DISCARDED, NF_TRUNCATED, NF_LIMIT, NF_NO_MEMORY, NF_FAILED
    enum: NF_SYNCHRONOUS, NF_TIMED, NF_IMMEDIATE, NF_ALLOCATE, NF_ABORT, NF_GATHER, NF_KEEP
    struct nf_part:
        const char* base
        int64_t start, end
    struct nf_parts:
        int64_t count
        nf_part* part
    struct entry:
        nf_contact* source
        int64_t context, tag, ignore, order
    ctypedef void nf_reducer(const char*, char*, int64_t) noexcept
    struct nf_step:
        nf_action action
        nf_contact* peer
        int64_t transfer, size, source "from", to
    struct nf_schedule:
        const nf_step* steps
        int64_t count, transfers, buffers, scratch
        nf_reducer* reduce
    ctypedef struct nf_request:
        nf_kind kind
        unsigned flags
        char* buffer
        int64_t capacity, size, since
        void *message
        const nf_schedule* schedule
        void *user
        entry envelope
        int status
        const char* reason
        nf_request* next
    struct nf_config:
        void* arena
        int64_t arena_size, eager_limit, connect_timeout, spin
        int own, daemon, thread, notify, lender
        const int64_t* clock
        void* pool
        int64_t pool_size, direct_after, link_after
    struct nf_info:
        int state
        nf_contact* peer
        int64_t life
        bint absent, over_budget
    struct nf_transfer:
        nf_kind kind
        int64_t size
        nf_info info
    struct nf_envelope:
        nf_contact* source
        int64_t context, tag, size
    struct nf_room:
        char* buffer
        int64_t capacity
        unsigned flags
    nf_endpoint* nf_open(const nf_config*)
    void nf_fail(nf_endpoint*)
    void nf_stop(nf_endpoint*)
    void nf_destroy(nf_endpoint*)
    nf_contact* nf_contact_at(nf_endpoint*, const char*)
    bint nf_forget(nf_endpoint*, bool (*)(nf_contact*, void*) noexcept, void*)
    bint nf_region(nf_endpoint*, int64_t, void*, int64_t)
    int nf_inject(nf_endpoint*, nf_contact*, int64_t, int64_t, const void*, int64_t)
    bint nf_start(nf_endpoint*, nf_request*)
    void nf_cancel(nf_endpoint*, nf_request*, bint)
    bint nf_put_back(nf_endpoint*, nf_request*)
    nf_request* nf_reap(nf_endpoint*, int64_t*)
    nf_reducer* nf_reducer_for(const char*, const char*)
    int nf_poll(nf_endpoint*)
    int nf_wait(nf_endpoint*, int64_t, int64_t)
    int64_t nf_due(nf_endpoint*)
    bint nf_spin(nf_endpoint*, int64_t)
    int nf_take(nf_endpoint*, nf_envelope*, nf_room*)
    int nf_doorbell(nf_endpoint*)
    bint nf_listen(nf_endpoint*, bint)
    void nf_slept(nf_endpoint*, int64_t)
    void nf_yield_to_daemon(nf_endpoint*)
    nf_info nf_inspect(nf_endpoint*, const nf_request*)
    int64_t nf_pending(nf_endpoint*, void**, int64_t)
    int64_t nf_transfers(nf_endpoint*, const nf_request*, nf_transfer*, int64_t)
    int64_t nf_unexpected(nf_endpoint*, nf_envelope*, int64_t)
    bint nf_was_behind(nf_endpoint*)
    const char* nf_ending(nf_endpoint*, nf_contact*, int64_t)
    const char* nf_take_discard(nf_endpoint*, nf_contact**)


@cython.final
cdef class Contact:
    cdef nf_contact* c
    cdef readonly str address
    cdef readonly object rank
    cdef object _alias  # the bare name under which `Core._contacts` also has it, if any


cdef class Envelope:
    cdef public object source, rank
    cdef public int64_t tag, size


cdef class Message(Envelope):
    cdef char* _base  # a long payload from malloc, until `data` takes it over
    # A payload that fits here needs no allocation.
    cdef char _short[32]
    cdef int64_t _length
    cdef object _memory


@cython.final
cdef class Reducer:
    cdef nf_reducer* c


@cython.final
cdef class Steps:
    cdef nf_schedule c
    cdef Core core  # the endpoint whose contacts the steps name
    cdef Memory _steps, _sizes
    cdef bint _bulk

    cdef int64_t _position(self, Memory span, int64_t size) except -1


@cython.final
cdef class Request:
    cdef nf_request c
    cdef Core core
    cdef readonly bint finished, cancelled, succeeded
    cdef public bint seen
    cdef public int64_t waiters
    cdef public object label
    cdef readonly object buffer
    cdef Memory _memory
    cdef object _error, _snapshot
    cdef Envelope _envelope
    cdef Contact _peer  # holds the envelope's source, so that the contact is not forgotten
    cdef readonly list _callbacks
    cdef readonly unsigned long thread
    cdef bint _retracted, _resolved

    cpdef object result(self, object cancelled)
    cpdef object hand_over(self, object cancelled)
    cdef nf_info _inspect(self) except *
    cdef Memory _payload(self)
    cdef object _failure(self)
    cdef object _explain(self)


@cython.final
cdef class Core:
    cdef nf_endpoint* ep
    cdef readonly Request sent
    cdef readonly object socket
    cdef object node
    cdef readonly list ranks
    cdef readonly int doorbell
    cdef int64_t finishes  # of requests and fast receives; `why` takes a change for progress
    cdef readonly bint inherited, starved
    cdef public object failure
    cdef object _memories, _daemon_error, _callbacks_due, _recent_address
    cdef Contact _recent
    cdef dict _contacts
    cdef list _failed_sends
    cdef nf_request* _batch
    cdef nf_request* _to_requeue  # a list of retracted receives whose messages could not yet be queued again
    cdef int64_t _reaped, _eager_limit, _new_contacts
    cdef bint _calling_back

    cpdef Contact contact(self, object address)
    cpdef Contact resolve(self, object address)
    cpdef bint send_at_once(self, object to, object data, object tag, int64_t context) except -1
    cpdef object receive_at_once(self, object source, object tag, int64_t context, object buffer, int64_t deadline)
    cpdef Request send(self, Contact to, object data, int64_t tag, int64_t context=*, bint synchronous=*, bint timed=*)
    cpdef Request receive(self, Contact source, int64_t tag, int64_t context=*, object buffer=*)
    cpdef Request receive_into(self, Contact source, int64_t tag, int64_t context, object buffer)
    cpdef Request run(self, Steps steps, list buffers, int64_t tag, int64_t context)
    cpdef bint poll(self) except -1
    cpdef bint wait(self, Request request, object timeout=*) except -1
    cpdef bint wait_until(self, Request request, int64_t deadline) except -1
    cpdef void retire(self, int64_t context, int64_t below) noexcept
    cpdef retract(self, Request request)
    cpdef bint spin(self) except -1
    cpdef void give_way(self) noexcept
    cdef int _open(self, const nf_config* config, object node, object socket, object memories) except -1
    cdef inline nf_endpoint* _own(self) except NULL
    cdef inline Contact _resolved(self, object address)
    cdef Contact _known(self, nf_contact* contact)
    cdef Request _new(self, nf_kind kind, Contact peer, int64_t tag, int64_t context)
    cdef Request _receive_into(self, Request request, object buffer)
    cdef Request _start(self, Request request, bint bulk=*)
    cdef int _discard_kept(self, Request truncated) except -1
    cdef list _transfers(self, Request collective)
    cdef int _settle(self, Request request) except -1
    cdef void _hold_peer(self, Request request) noexcept
    cdef int _collect(self) except -1
    cdef int _call_back(self) except -1
    cdef bint _advance(self, int64_t deadline) except -1
    cdef int _put_back(self, Request request) except -1
    cdef bint _requeue(self) noexcept


cpdef int64_t check_tag(object tag) except -1
cpdef int64_t deadline_after(object timeout) except -1
