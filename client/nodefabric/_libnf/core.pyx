"""Binds an open endpoint of libnf. `core.pyi` documents the interface.

The state of a request that Python sees changes only in `_settle`, which runs no Python code until the change
is complete. So no signal handler, finalizer or other thread ever sees half a change.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_CheckExact, PyByteArray_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_CheckExact, PyBytes_GET_SIZE
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset
from posix.unistd cimport read

from fabric_core.native.memory cimport Memory, adopt, allocate, borrow, zeroed

import sys
from collections import deque
from operator import index

import msgspec

from fabric_core.addresses import split_address
from fabric_core.limits import MAX_MESSAGE, MAX_REQUESTS, MAX_TAG
from nodefabric._errors import DaemonUnavailable, LimitExceeded, PeerLost, Truncated

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject*)

cdef extern from "base/spin.h":
    int64_t monotonic()

cdef extern from "control/report.h":
    enum: MAX_REPORT
    struct packer:
        unsigned char* bytes
        size_t capacity, size
    struct group:
        nf_kind kind
        nf_info info
        int64_t context, tag, order, since, size
        void* user
    struct groups:
        group* all
        unsigned count
    struct report:
        groups waits
        int64_t finished
    void report_wait(report*, group)
    void report_queued(report*, nf_endpoint*, void*, void*)
    void report_pack(const report*, packer*)

ANY = -1
SEND, RECEIVE, PROBE, CLAIM, REACH, WATCH, FLUSH, SYNC, CLOSE, CUSTOM, COLLECTIVE = range(NF_COLLECTIVE + 1)
DO_SEND, DO_RECEIVE, DO_WAIT, DO_COPY, DO_REDUCE, DO_NOTE, DO_EXPECT = range(NF_DO_EXPECT + 1)
STARVED = "there is no memory for a message that has arrived; it waits for a later receive"

cdef int64_t PLACEHOLDER = <int64_t>1 << 62  # this bit marks a placeholder's address; no real address has it
cdef int64_t FORGET_AFTER = 256  # after this many new contacts, libnf may forget unused ones
cdef int64_t BULK = 64 << 10  # bytes; a collective on more than this starts without the GIL


cpdef int64_t check_tag(object tag) except -1:
    cdef int64_t value = -1
    try:
        value = tag if type(tag) is int else index(tag)
    except OverflowError:
        pass
    except TypeError:
        raise TypeError(f"a tag is an integer, not {type(tag).__name__}") from None
    if value < 0:
        raise ValueError(f"a tag is from 0 to {MAX_TAG}, not {tag}")
    return value


cdef inline int64_t _tag(object tag) except -1:
    cdef int overflow
    cdef int64_t value = PyLong_AsLongLongAndOverflow(tag, &overflow) if PyLong_CheckExact(tag) else -1
    return value if value >= 0 else check_tag(tag)


cpdef int64_t deadline_after(object timeout) except -1:
    if timeout is None:
        return NF_NEVER
    if not timeout >= 0:
        raise ValueError(f"a timeout is None or a number of seconds from 0, not {timeout!r}")
    return monotonic() + <int64_t>(<double>min(timeout, 1e12) * 1e6)


cdef str _text(const char* text):
    return "" if text == NULL else text.decode("utf-8", "replace")


cdef str _discarded(str reason):
    """`reason`, and what became of the messages already sent.

    When only the receiver has ended, its daemon knows what it had received. When the whole node is lost,
    the last receipts are lost with it, so nobody knows.
    """
    fate = "may not have arrived" if reason.startswith('node "') else "were discarded"
    return f"{reason}, and messages already sent to it {fate}"


@cython.final
@cython.no_gc
cdef class Contact:
    @property
    def died(self):
        return self.c.died

    def lost(self, reason):
        return PeerLost(f'lost "{self.address}": {reason}', self.address)


cdef bool _may_forget(nf_contact* known, void* table) noexcept with gil:
    """libnf asks whether it may free a contact. Agree if only the table refers to the Python object.

    The two references that do not count are the table's entry and the local variable. This runs no Python
    code.
    """
    if known.user == NULL:
        return True
    cdef Contact contact = <Contact>known.user
    if references(<PyObject*>contact) > 2 + (contact._alias is not None):
        return False
    (<dict>table).pop(contact._alias, None)
    del (<dict>table)[contact.address]
    return True


@cython.no_gc
@cython.freelist(64)
cdef class Envelope:
    """Who sent a message, its tag and its size in bytes. In a job, `rank` is the sender's, or else None."""

    def __repr__(self):
        return f"{type(self).__name__}(source={self.source!r}, tag={self.tag}, size={self.size})"


@cython.no_gc
cdef class Message(Envelope):
    """An envelope with its payload."""

    def __dealloc__(self):
        if self._base != NULL:
            free(self._base)

    @property
    def data(self):
        """Writable, 16-byte aligned, and the caller's to keep."""
        if self._memory is None and self._base != NULL:
            self._memory, self._base = adopt(self._base, self._length), NULL
        elif self._memory is None:
            self._memory = allocate(self._length)
            memcpy((<Memory>self._memory).base, self._short, self._length)
        if type(self._memory) is Memory:
            self._memory = memoryview(self._memory)
        return self._memory


@cython.final
cdef class Reducer:
    @staticmethod
    def find(str operation, str type):
        cdef Reducer reducer = Reducer()
        reducer.c = nf_reducer_for(operation.encode(), type.encode())
        return None if reducer.c == NULL else reducer

    def __call__(self, Memory left not None, Memory right not None):
        cdef char* operand = left.at(0, right.size)
        with nogil:
            self.c(operand, right.base, right.size)
        return right


@cython.final
cdef class Steps:
    @staticmethod
    def placeholder(int64_t number, int64_t size):
        cdef Memory span = Memory.__new__(Memory)
        span.base, span.size = <char*>(PLACEHOLDER | number << NF_OFFSET_BITS), size
        return span

    def __init__(self, Core core, list steps, list sizes, Reducer reducer):
        cdef Contact peer
        self.core, self._steps, self._sizes = core, allocate(len(steps) * sizeof(nf_step)), allocate(8 * len(sizes))
        for number, size in enumerate(sizes):
            self._sizes.put(8 * number, size)
        self._steps.owner = {each[1] for each in steps}  # keeps the contacts that the steps name alive
        cdef nf_step* step = <nf_step*>self._steps.base
        self.c.steps, self.c.count = step, len(steps)
        self.c.scratch, self.c.buffers, self._bulk = sizes[0], len(sizes) - 1, sum(sizes) > BULK
        self.c.reduce = NULL if reducer is None else reducer.c
        for step.action, peer, step.transfer, step.size, source, target in steps:
            step.peer = NULL if peer is None else peer.c
            step.source, step.to = self._position(source, step.size), self._position(target, step.size)
            self.c.transfers += step.action <= NF_DO_RECEIVE
            step += 1

    cdef int64_t _position(self, Memory span, int64_t size) except -1:
        """A placeholder's position as libnf encodes it: the buffer's number above an offset."""
        if span is None or size == 0:
            return 0
        cdef int64_t position = <int64_t>span.at(0, size) ^ PLACEHOLDER
        if position >> NF_OFFSET_BITS > self.c.buffers:
            raise ValueError("a step names memory that is no placeholder")
        return position


@cython.final
@cython.freelist(256)
cdef class Request:
    def __dealloc__(self):
        if self.c.flags & NF_ALLOCATE:
            free(self.c.buffer)

    @property
    def kind(self):
        return self.c.kind

    @property
    def contact(self):
        return None if self.c.envelope.source == NULL else self.core._known(self.c.envelope.source)

    @property
    def context(self):
        return self.c.envelope.context

    @property
    def tag(self):
        return self.c.envelope.tag

    @property
    def size(self):
        return self.c.size

    @property
    def capacity(self):
        return self.c.capacity

    @property
    def memory(self):
        return self._payload()

    @property
    def data(self):
        return memoryview(self._payload())

    @property
    def error(self):
        return self._failure()

    @property
    def life(self):
        return 0 if self.core is None else nf_inspect(self.core._own(), &self.c).life

    def inspect(self):
        return msgspec.msgpack.decode(self.core.report([self])[0])["waits"][0]

    cdef nf_info _inspect(self) except *:
        if self._snapshot is not None:
            return (<nf_info*>(<Memory>self._snapshot).base)[0]
        return nf_inspect(self.core._own(), &self.c)

    cdef Memory _payload(self):
        if self.finished and self.c.flags & NF_ALLOCATE and self.c.buffer != NULL:
            self._memory = adopt(self.c.buffer, self.c.size)
            self.c.flags &= ~NF_ALLOCATE
        return self._memory

    cdef object _failure(self):
        """The request's error. It is made on first use, since `_settle` may run no Python code."""
        if self.finished and not self._resolved:
            if self.c.status > NF_CANCELLED or (self.c.kind == NF_FLUSH and not self.cancelled):
                self._error = self._explain()
            self._resolved = True
        return self._error

    cdef object _explain(self):
        reason = _text(self.c.reason)
        unseen = self.core._unseen_failure(self) if self.c.kind == NF_FLUSH else None
        if self.c.status == NF_OK:
            return unseen
        if self.c.status == NF_LOST or self.c.status == NF_DISCARDED:
            return self.contact.lost(reason if self.c.status == NF_LOST else _discarded(reason))
        if self.c.status == NF_LIMIT:
            return LimitExceeded(reason)
        if self.c.status == NF_FAILED:
            if reason and self.core._daemon_error is None:
                self.core._daemon_error = DaemonUnavailable(f"the endpoint cannot go on: {reason}")
                self.core.failure = self.core.failure or self.core._daemon_error
            cause = self.core._daemon_error or self.core.failure
            return type(cause)(*cause.args)
        if self.c.kind == NF_COLLECTIVE and self.c.status == NF_NO_MEMORY:
            return MemoryError("there is no memory for a collective's intermediate results")
        message = f'a message of {self.size} bytes from "{self.contact.address}"'
        if self.c.status == NF_TRUNCATED:
            return Truncated(f"{message} does not fit a buffer of {self.c.capacity}", self.size)
        return MemoryError(f"there is no memory for {message}; it stays queued")

    cpdef object result(self, object cancelled):
        cdef Envelope envelope
        if self.cancelled:
            raise cancelled("the request was cancelled, or its endpoint closed")
        if self._failure() is not None:
            self.seen = True
            raise self._error.with_traceback(None)
        if self.c.kind != NF_RECEIVE and self.c.kind != NF_PROBE:
            return None
        cdef Contact source = self.core._known(self.c.envelope.source)
        if self.buffer is not None or self.c.kind == NF_PROBE:
            envelope = self._envelope or Envelope.__new__(Envelope)
        else:
            envelope = Message.__new__(Message)
            (<Message>envelope)._memory = self._payload()
        envelope.source = source.address
        envelope.rank = source.rank
        envelope.tag = self.c.envelope.tag
        envelope.size = self.c.size
        return envelope

    cpdef object hand_over(self, object cancelled):
        try:
            if self.c.status == NF_TRUNCATED and self.c.message != NULL:
                self._failure()  # make the error first, so that a `MemoryError` leaves the message intact
                self.core._discard_kept(self)
            return self.result(cancelled)
        except MemoryError:
            self.core.retract(self)
            raise


@cython.final
@cython.no_gc_clear
cdef class Core:
    def __init__(self, Memory arena, welcome, connect_timeout, Memory clock=None, Memory pool=None, int lender=-1):
        cdef nf_config config
        memset(&config, 0, sizeof(config))
        config.arena, config.arena_size, config.connect_timeout = arena.base, arena.size, connect_timeout
        config.eager_limit, config.spin = welcome["eager_limit"], welcome["spin_us"]
        config.own = config.daemon = config.thread = config.notify = -1
        config.clock = NULL if clock is None else <int64_t*>clock.base
        config.pool, config.pool_size = NULL if pool is None else pool.base, 0 if pool is None else pool.size
        config.direct_after = welcome.get("direct_after", 0)
        config.lender, config.link_after = lender, welcome.get("link_after", 0)
        self._open(&config, welcome["node"], "", (arena, clock, pool))

    cdef int _open(self, const nf_config* config, object node, object socket, object memories) except -1:
        """`memories` keeps everything that `config` points to alive."""
        self.socket, self.node = socket, node
        self.doorbell, self._eager_limit = config.own, config.eager_limit
        self._memories, self._recent_address = memories, object()
        self.ranks, self._contacts, self._failed_sends, self._callbacks_due = [], {}, [], deque()
        self.sent = Request()
        self.sent.finished, self.sent.succeeded, self.sent.label = True, True, ""
        self.ep = nf_open(config)
        if self.ep == NULL:
            PyErr_SetFromErrno(OSError)
        return 0

    def __dealloc__(self):
        if self.ep != NULL and not self.inherited:
            nf_destroy(self.ep)

    def check(self):
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)

    cdef inline nf_endpoint* _own(self) except NULL:
        """The C endpoint. Raises in a forked child, where its lock may have been copied while held."""
        if self.inherited:
            self.check()
        return self.ep

    # Addresses.

    cpdef Contact contact(self, object address):
        cdef Contact contact = self._contacts.get(address)
        if contact is None:
            full = "/".join(split_address(address, self.node)).encode()
            contact = self._contacts[address] = self._known(nf_contact_at(self._own(), full))
            if address != contact.address:
                contact._alias = address
        return contact

    cpdef Contact resolve(self, object address):
        if isinstance(address, str):
            if address is not self._recent_address:
                self._recent, self._recent_address = self.contact(address), address
            return self._recent
        if not self.ranks or not (PyLong_CheckExact(address) or hasattr(address, "__index__")):
            raise TypeError(f'an address is a str such as "node/name", not {type(address).__name__}')
        if not 0 <= address < len(self.ranks):
            raise ValueError(f"there is no rank {address} in a job of {len(self.ranks)}")
        return self.ranks[address]

    cdef inline Contact _resolved(self, object address):
        if address is self._recent_address:
            return self._recent
        return <Contact>address if type(address) is Contact else self.resolve(address)

    cdef Contact _known(self, nf_contact* known):
        """The Python object for one of libnf's contacts, made on first use."""
        cdef Contact contact
        if known == NULL:
            raise MemoryError("there is no memory for another address")
        if known.user == NULL:
            contact = Contact()
            contact.c, contact.address = known, _text(known.address)
            contact = self._contacts.setdefault(contact.address, contact)
            known.user = <void*>contact
            self._new_contacts += 1
        return <Contact>known.user

    def enrol(self, addresses):
        cdef Contact contact
        self.ranks = [self.contact(address) for address in addresses]
        for rank, contact in enumerate(self.ranks):
            contact.rank, contact.c.has_lived = rank, True

    def ending(self, Contact contact not None, life=0):
        return _text(nf_ending(self._own(), contact.c, life))

    def take_discard(self, Contact contact):
        cdef nf_contact* known = NULL if contact is None else contact.c
        cdef const char* reason = nf_take_discard(self._own(), &known)
        return None if reason == NULL else self._known(known).lost(_discarded(_text(reason)))

    def _unseen_failure(self, Request flush):
        """The oldest error of a send before `flush` that the program has not seen.

        It stands for all the earlier errors of sends to that address, which are marked as seen.
        """
        cdef Request send
        self._failed_sends = [send for send in self._failed_sends if not send.seen]
        earlier = [send for send in self._failed_sends if send.c.envelope.order < flush.c.envelope.order]
        contact = flush.contact or (earlier[0].contact if earlier else None)
        for send in earlier:
            send.seen = send.contact is contact
        return earlier[0].error if earlier else None

    def set_region(self, number, Memory memory):
        if not nf_region(self._own(), number, NULL if memory is None else memory.base, memory.size if memory else 0):
            raise MemoryError("there is no memory for another region")

    # The fast paths, with no request. They use a bytes or bytearray object without the buffer protocol, which
    # is safe while the GIL is held.

    cpdef bint send_at_once(self, object to, object data, object tag, int64_t context) except -1:
        cdef Contact contact = self._resolved(to)
        cdef nf_contact* peer = contact.c
        cdef int64_t number = _tag(tag)
        cdef Memory lent
        cdef int sent
        if PyBytes_CheckExact(data):
            sent = nf_inject(self._own(), peer, context, number, PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data))
        elif PyByteArray_CheckExact(data):
            sent = nf_inject(self._own(), peer, context, number, PyByteArray_AS_STRING(data), PyByteArray_GET_SIZE(data))
        else:
            lent = borrow(data, False)
            sent = nf_inject(self._own(), peer, context, number, lent.base, lent.size)
        if sent:
            nf_yield_to_daemon(self.ep)
        # The message is sent, and other requests have finished meanwhile.
        if sent > 1:
            self._collect()
        return sent > 0

    cpdef object receive_at_once(self, object source, object tag, int64_t context, object buffer, int64_t deadline):
        cdef nf_envelope wanted
        if self._to_requeue != NULL:
            return None
        cdef Contact contact = None if source is None else self._resolved(source)
        wanted.source = NULL if contact is None else contact.c
        wanted.context, wanted.tag = context, -1 if tag is None else _tag(tag)
        cdef Envelope result = <Envelope>(Message.__new__(Message) if buffer is None else Envelope.__new__(Envelope))
        cdef Memory lent = None if buffer is None or PyByteArray_CheckExact(buffer) else borrow(buffer, True)
        cdef nf_endpoint* ep = self._own()
        cdef nf_room room
        cdef int attempt, taken
        room.flags = (NF_ALLOCATE if buffer is None else 0) | (0 if deadline else NF_IMMEDIATE)
        for attempt in range(2):
            if buffer is None:
                room.buffer, room.capacity = (<Message>result)._short, sizeof((<Message>result)._short)
            elif lent is None:
                room.buffer, room.capacity = PyByteArray_AS_STRING(buffer), PyByteArray_GET_SIZE(buffer)
            else:
                room.buffer, room.capacity = lent.base, lent.size
            if (taken := nf_take(ep, &wanted, &room)) or attempt or not deadline:
                break
            with nogil:
                nf_spin(ep, deadline)
            PyErr_CheckSignals()  # let a handler raise now, while no message has been taken
        if taken <= 0:
            return None
        if buffer is None:
            (<Message>result)._base = room.buffer if wanted.size > room.capacity else NULL
            (<Message>result)._length = wanted.size
        result.source, result.rank = (<Contact>wanted.source.user).address, (<Contact>wanted.source.user).rank
        result.tag, result.size = wanted.tag, wanted.size
        self.finishes += 1
        return result

    # Starting.

    cpdef Request send(self, Contact to, object data, int64_t tag, int64_t context=0, bint synchronous=False, bint timed=False):
        cdef Memory memory = None
        cdef char* base
        cdef int64_t size
        if PyBytes_CheckExact(data):
            base, size = PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data)
        elif PyByteArray_CheckExact(data):
            base, size = PyByteArray_AS_STRING(data), PyByteArray_GET_SIZE(data)
        else:
            memory = borrow(data, False)
            base, size = memory.base, memory.size
        if to is None or tag | context < 0 or (size >> 32 and size > MAX_MESSAGE):
            raise ValueError(f"cannot send {size} bytes with tag {tag} in context {context}")
        cdef int sent = 0 if synchronous else nf_inject(self._own(), to.c, context, tag, base, size)
        if sent > 1:
            self._collect()
        if sent:
            return self.sent
        # The request outlives this call, so the bytearray must not be resized.
        if PyByteArray_CheckExact(data):
            memory = borrow(data, False)
            base, size = memory.base, memory.size
        cdef Request request = self._new(NF_SEND, to, tag, context)
        request.buffer, request._memory = data, memory
        request.c.buffer, request.c.capacity = base, size
        request.c.flags = (NF_SYNCHRONOUS if synchronous else 0) | (NF_TIMED if timed else 0)
        return self._start(request)

    def send_parts(self, Contact to not None, list parts, int64_t tag, bint timed):
        cdef list lent = [borrow(part, False) for part in parts]
        cdef Memory memory, table = allocate(sizeof(nf_parts) + len(lent) * sizeof(nf_part))
        cdef nf_parts* gather = <nf_parts*>table.base
        cdef int64_t size = 0
        gather.count = len(lent)
        for i, memory in enumerate(lent):
            gather.part[i] = nf_part(memory.base, size, size + memory.size)
            size += memory.size
        if size <= self._eager_limit:
            return self.send(to, b"".join(lent), tag, 0, False, timed)
        if size > MAX_MESSAGE:
            raise ValueError(f"cannot send {size} bytes")
        cdef Request request = self._new(NF_SEND, to, tag, 0)
        request.buffer, request._memory = lent, table
        request.c.buffer, request.c.capacity = table.base, size
        request.c.flags = NF_GATHER | (NF_TIMED if timed else 0)
        return self._start(request)

    cpdef Request receive(self, Contact source, int64_t tag, int64_t context=0, object buffer=None):
        return self._start(self._receive_into(self._new(NF_RECEIVE, source, tag, context), buffer))

    cpdef Request receive_into(self, Contact source, int64_t tag, int64_t context, object buffer):
        cdef Request request = self._receive_into(self._new(NF_RECEIVE, source, tag, context), buffer)
        request.c.flags = NF_KEEP
        # Allocate the result now: after a later `MemoryError`, queueing the message again would need a copy.
        request._envelope = Envelope.__new__(Envelope)
        return self._start(request)

    cpdef Request run(self, Steps steps, list buffers, int64_t tag, int64_t context):
        cdef Request request = self._new(NF_COLLECTIVE, None, tag, context)
        cdef Memory buffer
        cdef int64_t i
        if steps.core is not self or len(buffers) != steps.c.buffers:
            raise ValueError("the steps were compiled for another endpoint, or for other buffers")
        request._memory = allocate(steps.c.buffers * sizeof(char*))
        for i in range(steps.c.buffers):
            buffer = buffers[i]
            (<char**>request._memory.base)[i] = buffer.at(0, steps._sizes.get(8 * (1 + i)))
        request._memory.owner = steps, buffers
        request.c.schedule, request.c.buffer = &steps.c, request._memory.base
        return self._start(request, steps._bulk)

    def receive_claimed(self, Request claim not None, buffer=None):
        cdef Request request = self._receive_into(self._new(NF_RECEIVE, claim.contact, claim.tag, claim.context), buffer)
        if claim.c.kind != NF_CLAIM or not claim.finished or claim.c.message == NULL:
            raise ValueError("this probe holds no message")
        request.c.message, claim.c.message = claim.c.message, NULL
        return self._start(request)

    cdef int _discard_kept(self, Request truncated) except -1:
        """Consume the message that a truncated receive still holds, by receiving it into no space."""
        cdef Request request = self._new(NF_RECEIVE, truncated.contact, truncated.tag, truncated.context)
        request.c.message, truncated.c.message = truncated.c.message, NULL
        nf_start(self._own(), &request.c)  # finishes at once
        return self._collect()

    def probe(self, Contact source, tag, context=0, claim=False):
        return self._start(self._new(NF_CLAIM if claim else NF_PROBE, source, tag, context))

    def peek(self, Contact source, tag, context=0, claim=False, wait=True):
        cdef Request request = self._new(NF_CLAIM if claim else NF_PROBE, source, tag, context)
        request.c.flags = NF_IMMEDIATE
        if not self._start(request).cancelled:
            return request
        if not wait or not self.was_behind():
            return None
        self.synchronise()
        return self.peek(source, tag, context, claim, False)

    def was_behind(self):
        return nf_was_behind(self._own())

    def begin(self, kind, Contact peer=None, label=""):
        cdef Request request = self._new(kind, peer, 0, 0)
        request.label = label
        return self._start(request)

    def close(self, abort):
        cdef Request request = self._new(NF_CLOSE, None, 0, 0)
        request.c.flags = NF_ABORT if abort else 0
        return self._start(request)

    cdef Request _new(self, nf_kind kind, Contact peer, int64_t tag, int64_t context):
        if tag < -1 or context < 0:
            raise ValueError(f"bad tag {tag} or context {context}")
        cdef Request request = Request.__new__(Request)
        request.core, request.label, request._peer = self, "", peer
        request.c.kind, request.c.user = kind, <void*>request
        request.c.envelope.source = NULL if peer is None else peer.c
        request.c.envelope.context, request.c.envelope.tag = context, tag
        request.c.envelope.ignore = -1 if tag < 0 else 0
        return request

    cdef Request _receive_into(self, Request request, object buffer):
        if buffer is None:
            request.c.flags = NF_ALLOCATE
        else:
            request.buffer, request._memory = buffer, borrow(buffer, True)
            request.c.buffer, request.c.capacity = request._memory.base, request._memory.size
        return request

    cdef Request _start(self, Request request, bint bulk=False):
        cdef nf_endpoint* ep = self._own()
        cdef bint over, searches = NF_RECEIVE <= request.c.kind <= NF_CLAIM and request.c.message == NULL
        if self._to_requeue != NULL and searches and not self._requeue():
            raise MemoryError(STARVED)
        Py_INCREF(request)  # libnf holds this reference until the request is reaped
        if bulk:
            with nogil:
                over = nf_start(ep, &request.c)
        else:
            over = nf_start(ep, &request.c)
        if over:
            Py_DECREF(request)
            # libnf gives an order to each request that it accepts, so this one was refused.
            if not (request.c.envelope.order or request.c.kind == NF_SYNC or request.c.kind == NF_CLOSE):
                self.check()
                raise request._explain()
            self._settle(request)
        try:
            self._collect()
        except BaseException:  # a callback was interrupted, and the caller will never see this request
            self.retract(request)
            raise
        return request

    # Finishing.

    cdef int _settle(self, Request request) except -1:
        """Show Python that libnf has finished the request."""
        request.finished = True
        request.succeeded = request.c.status == NF_OK
        request.cancelled = request.c.status == NF_CANCELLED and not request._resolved
        self.finishes += not request.cancelled
        if request.c.envelope.source != (NULL if request._peer is None else request._peer.c):
            self._hold_peer(request)
        if request._callbacks is not None:
            self._callbacks_due.append(request)
        if request._retracted:
            self._put_back(request)
        if request.c.kind == NF_SEND:
            if request.c.status > NF_CANCELLED:
                while self._failed_sends and (<Request>self._failed_sends[-1]).seen:
                    self._failed_sends.pop()
                if len(self._failed_sends) < MAX_REQUESTS:
                    self._failed_sends.append(request)
            request.buffer = None
        request._memory = None  # unlocks the caller's buffer
        return 0

    cdef void _hold_peer(self, Request request) noexcept:
        cdef nf_contact* source = request.c.envelope.source
        try:
            request._peer = None if source == NULL else self._known(source)
        except MemoryError:
            source.has_lived = True  # libnf never forgets such a contact, so the pointer stays valid

    cdef int _collect(self) except -1:
        """Settle the requests that libnf has finished. A finalizer may re-enter this method."""
        cdef Request request
        cdef bint called = False
        while True:
            if self._batch == NULL:
                self._batch = nf_reap(self.ep, &self._reaped)
            if self._batch != NULL:
                request = <Request>self._batch.user
                self._batch = self._batch.next
                Py_DECREF(request)
                called |= request._callbacks is not None
                self._settle(request)
            elif called and not self._calling_back:
                called = False
                self._call_back()
            else:
                if self._new_contacts >= FORGET_AFTER and nf_forget(self.ep, _may_forget, <void*>self._contacts):
                    self._new_contacts = 0
                return 0

    cdef int _call_back(self) except -1:
        """Run the callbacks that are due, never one inside another.

        If one is interrupted, as by Ctrl-C, the interruption is raised after the rest have run.
        """
        cdef Request request
        interruption = None
        self._calling_back = True
        try:
            while self._callbacks_due:
                request = self._callbacks_due.popleft()
                callbacks, request._callbacks = request._callbacks, None
                for callback in callbacks:
                    try:
                        callback(request)
                    except Exception as error:
                        sys.excepthook(type(error), error, error.__traceback__)
                    except BaseException as error:
                        interruption = error
        finally:
            self._calling_back = False
        if interruption is not None:
            raise interruption
        return 0

    def on_done(self, Request request not None, callback):
        # Allocate first: that may run a finalizer or another thread, which must not happen after the check.
        callbacks = [callback]
        if request.finished:
            callback(request)
        elif request._callbacks is None:
            request._callbacks = callbacks
        else:
            request._callbacks.append(callback)

    def forget(self, Request request not None, callback):
        if not request.finished and request._callbacks is not None:
            request._callbacks[:] = [other for other in request._callbacks if other != callback]

    def finish(self, Request request not None, error=None):
        if not request.finished and not request._resolved:
            request._error, request._resolved = error, True
            self.release(request)

    # Waiting.

    cpdef bint poll(self) except -1:
        cdef int found = nf_poll(self._own())
        self.starved = not self._requeue() or found < 0
        self._collect()
        return found > 0

    cpdef bint wait(self, Request request, object timeout=None) except -1:
        return request.finished or self.wait_until(request, deadline_after(timeout))

    cpdef bint wait_until(self, Request request, int64_t deadline) except -1:
        request.waiters += 1
        request.thread = PyThread_get_thread_ident()
        try:
            while not request.finished and self._advance(deadline):
                pass
        finally:
            request.waiters -= 1
        return request.finished

    def wait_any(self, list requests, timeout=None):
        cdef Request request
        cdef int64_t deadline = deadline_after(timeout)
        cdef bint in_time = True
        for request in requests:
            request.waiters += 1
            request.thread = PyThread_get_thread_ident()
        try:
            while True:
                for request in requests:
                    if request.finished:
                        return request
                if not in_time:
                    return None
                in_time = self._advance(deadline)
        finally:
            for request in requests:
                request.waiters -= 1

    cdef bint _advance(self, int64_t deadline) except -1:
        """Wait until another request may have finished. Returns False once the deadline has passed."""
        cdef nf_endpoint* ep = self._own()
        cdef int64_t reaped = self._reaped
        cdef int found = 0
        if self._to_requeue != NULL and not self._requeue():
            found = -1
        elif self._batch == NULL:
            with nogil:
                found = nf_wait(ep, reaped, deadline)
        self._collect()
        PyErr_CheckSignals()  # only here is a handler free to wait on this endpoint or to close it
        if found < 0 and self._reaped == reaped:
            raise MemoryError(STARVED)
        return deadline == NF_NEVER or monotonic() < deadline

    def synchronise(self, timeout=None):
        return self.wait(self.begin(NF_SYNC), timeout)

    cpdef void give_way(self) noexcept:
        nf_yield_to_daemon(self.ep)

    cpdef bint spin(self) except -1:
        cdef nf_endpoint* ep = self._own()
        cdef bint came
        if self.starved:
            raise MemoryError(STARVED)
        with nogil:
            came = nf_spin(ep, NF_NEVER)
        return came

    def has_headroom(self):
        return nf_has_headroom()

    def loop_doorbell(self):
        cdef int doorbell = nf_doorbell(self._own())
        if doorbell < 0:
            PyErr_SetFromErrno(OSError)
        return doorbell

    def listen(self, bint on):
        cdef char[512] signals
        read(self.doorbell, signals, sizeof(signals))
        self.poll()
        return nf_listen(self.ep, on)

    @property
    def due(self):
        return nf_due(self.ep)

    def slept(self, time):
        nf_slept(self._own(), time)

    # Giving up.

    def cancel(self, Request request not None, timeout=None):
        if not request.finished:
            nf_cancel(self._own(), &request.c, False)
            if nf_inspect(self.ep, &request.c).state == NF_CANCELLING:
                self.synchronise(timeout)
            self._collect()
        return request.cancelled

    def release(self, Request request not None):
        if not request.finished:
            nf_cancel(self._own(), &request.c, True)
            self._collect()

    def abandon(self, Request request not None):
        self.release(request)
        return self.wait(request) and request.cancelled

    cpdef void retire(self, int64_t context, int64_t below) noexcept:
        cdef nf_request request
        memset(&request, 0, sizeof(request))
        request.kind, request.envelope.context, request.envelope.tag = NF_RETIRE, context, below
        if not self.inherited:
            nf_start(self.ep, &request)

    cpdef retract(self, Request request):
        request._retracted = True
        if request.finished:
            self._put_back(request)
            self._collect()
        else:
            self.release(request)

    cdef int _put_back(self, Request request) except -1:
        """Undo a finished request that nobody will see: queue its message, or its error, again."""
        cdef Memory lent
        cdef bint holds_a_message = request.c.status == NF_TRUNCATED or request.c.kind == NF_CLAIM
        if request.c.kind == NF_FLUSH and request.c.status == NF_DISCARDED and not request.cancelled:
            request.cancelled = nf_put_back(self._own(), &request.c)
        elif holds_a_message and request.c.message != NULL and not request.cancelled:
            request.cancelled = request._resolved = nf_put_back(self._own(), &request.c)
            request._error = None
        elif request.c.kind == NF_RECEIVE and request.c.status == NF_OK and not request.cancelled:
            if request.buffer is not None:
                lent = request._memory or borrow(request.buffer, False)
                request.c.buffer = lent.base
            if not nf_put_back(self._own(), &request.c):
                if request.buffer is not None:
                    raise MemoryError("there is no memory to queue an interrupted receive's message again")
                Py_INCREF(request)
                request.c.next, self._to_requeue = self._to_requeue, &request.c
            request.cancelled = True
        return 0

    cdef bint _requeue(self) noexcept:
        """Queue the messages that `_put_back` had no memory for. No receive may start until this succeeds."""
        cdef nf_request* first
        while self._to_requeue != NULL and nf_put_back(self.ep, self._to_requeue):
            first, self._to_requeue = self._to_requeue, self._to_requeue.next
            Py_DECREF(<Request>first.user)
        return self._to_requeue == NULL

    # Inspecting and closing.

    def pending(self):
        cdef int64_t i, room = nf_pending(self._own(), NULL, 0)
        cdef Memory scratch = allocate(room * sizeof(void*))
        cdef void** users = <void**>scratch.base
        found = []  # the loop below makes no object, so no finalizer can free a request under it
        for i in range(min(room, nf_pending(self.ep, users, room))):
            if users[i] != NULL:
                found.append(<object>users[i])
        return [each for request in found for each in (request, *self._transfers(request))]

    cdef list _transfers(self, Request collective):
        """A collective's pending sends and receives, as they are now."""
        cdef int64_t i, room = nf_transfers(self.ep, &collective.c, NULL, 0)
        cdef Memory scratch = allocate(room * sizeof(nf_transfer))
        cdef nf_transfer* out = <nf_transfer*>scratch.base
        cdef Request transfer
        found = []
        for i in range(min(room, nf_transfers(self.ep, &collective.c, out, room)) if room else 0):
            transfer = self._new(out[i].kind, self._known(out[i].info.peer), collective.tag, collective.context)
            transfer.c.size, transfer.label = out[i].size, collective.label
            transfer.c.envelope.order, transfer.c.since = collective.c.envelope.order, collective.c.since
            transfer._snapshot = scratch.clone(<char*>&out[i].info - scratch.base, sizeof(nf_info))
            found.append(transfer)
        return found

    def report(self, list requests):
        cdef Memory scratch = zeroed(sizeof(report)), room = allocate(MAX_REPORT)
        cdef report* found = <report*>scratch.base
        cdef packer out = packer(<unsigned char*>room.base, room.size, 0)
        cdef Request request
        cdef group wait
        memset(&wait, 0, sizeof(wait))
        for request in requests:
            wait.kind, wait.info, wait.user = request.c.kind, request._inspect(), <void*>request
            wait.context, wait.tag, wait.size = request.c.envelope.context, request.c.envelope.tag, request.c.size
            wait.order, wait.since = request.c.envelope.order, request.c.since
            report_wait(found, wait)
        report_queued(found, self._own(), NULL, NULL)
        found.finished = self.finishes
        report_pack(found, &out)
        return room.read(0, out.size), [<object>found.waits.all[i].user for i in range(found.waits.count)]

    def unexpected(self):
        cdef int64_t i, room = nf_unexpected(self._own(), NULL, 0)
        cdef Memory scratch = allocate(room * sizeof(nf_envelope))
        cdef nf_envelope* out = <nf_envelope*>scratch.base
        sources = []  # hold each contact before a finalizer can run and have it forgotten
        for i in range(min(room, nf_unexpected(self.ep, out, room))):
            sources.append(self._known(out[i].source))
        return [(source.address, out[i].tag, out[i].context) for i, source in enumerate(sources)]

    def fail(self, error):
        self._daemon_error = self._daemon_error or error
        self.failure = self.failure or error
        nf_fail(self._own())
        self._collect()

    def stop(self):
        cdef nf_endpoint* ep = self._own()
        with nogil:
            nf_stop(ep)
        self.doorbell = -1
        self._requeue()
        self._failed_sends.clear()

    def disown(self, error):
        self.failure, self.inherited = error, True
