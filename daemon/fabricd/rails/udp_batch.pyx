"""Many datagrams in one system call, with segmentation offload in both directions."""

cimport cython
from libc.errno cimport EAGAIN, errno
from libc.stdint cimport int64_t, uint16_t
from libc.string cimport memcmp, memcpy
from posix.time cimport gettimeofday, timeval

from fabric_core.native.memory cimport Memory, allocate, zeroed

cdef extern from "<sys/socket.h>" nogil:
    struct iovec:
        void* iov_base
        size_t iov_len
    struct msghdr:
        void* msg_name
        unsigned msg_namelen
        iovec* msg_iov
        size_t msg_iovlen
        void* msg_control
        size_t msg_controllen
    struct mmsghdr:
        msghdr msg_hdr
        unsigned msg_len
    struct cmsghdr:
        size_t cmsg_len
        int cmsg_level
        int cmsg_type
    enum: MSG_DONTWAIT, SOL_SOCKET, SCM_TIMESTAMP
    ssize_t sendto(int, const void*, size_t, int, const void*, unsigned)
    ssize_t recvmsg(int, msghdr*, int)
    int sendmmsg(int, mmsghdr*, unsigned, int)
    int recvmmsg(int, mmsghdr*, unsigned, int, void*)
    cmsghdr* CMSG_FIRSTHDR(msghdr*)
    cmsghdr* CMSG_NXTHDR(msghdr*, cmsghdr*)
    unsigned char* CMSG_DATA(cmsghdr*)
    size_t CMSG_LEN(size_t)
    size_t CMSG_SPACE(size_t)

cdef extern from "<netinet/udp.h>":
    enum: SOL_UDP, UDP_SEGMENT, UDP_GRO

cdef enum:
    SEND_MESSAGES = 64
    SEND_DATAGRAMS = 512
    MAX_SEGMENTS = 64  # the kernel's limit
    MAX_PAYLOAD = 65507
    RECEIVE_MESSAGES = 32
    RECEIVE_SIZE = 65536
    ADDRESS_SIZE = 32

cdef struct Extras:
    char address[ADDRESS_SIZE]
    size_t control[8]

cdef struct Outgoing:
    mmsghdr messages[SEND_MESSAGES]
    Extras extras[SEND_MESSAGES]
    iovec datagrams[SEND_DATAGRAMS]

cdef struct Incoming:
    mmsghdr messages[RECEIVE_MESSAGES]
    Extras extras[RECEIVE_MESSAGES]
    iovec spaces[RECEIVE_MESSAGES]


cdef int64_t _microseconds(timeval time) noexcept:
    return <int64_t>time.tv_sec * 1000000 + time.tv_usec


cdef bint _can_extend(msghdr* message, Memory address, size_t length, size_t most_segments) noexcept:
    cdef size_t count = message.msg_iovlen, segment = message.msg_iov[0].iov_len
    # Only the last segment may be short. A short one is never added to a single datagram, because that may be
    # an MTU probe, whose failure would drop both.
    return (
        count < most_segments
        and (length == segment or (length < segment and count > 1))
        and message.msg_iov[count - 1].iov_len == segment
        and count * segment + length <= MAX_PAYLOAD
        and message.msg_namelen == address.size
        and memcmp(message.msg_name, address.base, address.size) == 0
    )


cdef void _ask_for_segments(msghdr* message) noexcept:
    cdef uint16_t segment = message.msg_iov[0].iov_len
    message.msg_controllen = CMSG_SPACE(sizeof(segment))
    cdef cmsghdr* control = CMSG_FIRSTHDR(message)
    control.cmsg_level = SOL_UDP
    control.cmsg_type = UDP_SEGMENT
    control.cmsg_len = CMSG_LEN(sizeof(segment))
    memcpy(CMSG_DATA(control), &segment, sizeof(segment))


cdef int _send(int fd, mmsghdr* messages, int count) noexcept:
    """`sendmmsg`, by a cheaper call for a lone datagram."""
    cdef msghdr* first = &messages.msg_hdr
    cdef iovec* data = first.msg_iov
    if count > 1 or first.msg_iovlen > 1:
        return sendmmsg(fd, messages, count, MSG_DONTWAIT)
    return -1 if sendto(fd, data.iov_base, data.iov_len, MSG_DONTWAIT, first.msg_name, first.msg_namelen) < 0 else 1


cdef int _receive(int fd, mmsghdr* messages, bint many) noexcept:
    """Use `recvmsg` if one datagram is expected: `recvmmsg` would delay it by trying to read another."""
    if many:
        return max(0, recvmmsg(fd, messages, RECEIVE_MESSAGES, MSG_DONTWAIT, NULL))
    cdef ssize_t length = recvmsg(fd, &messages.msg_hdr, MSG_DONTWAIT)
    messages.msg_len = length
    return length >= 0


@cython.final
cdef class SendBatch:
    def __cinit__(self):
        self._storage = zeroed(sizeof(Outgoing))
        self.most_segments = MAX_SEGMENTS

    cpdef bint has_room(self) noexcept:
        return self._messages < SEND_MESSAGES and self._datagrams < SEND_DATAGRAMS

    cpdef int add(self, Memory address, Memory data, int64_t start, int64_t length) except -1:
        if not self.has_room() or address.size > ADDRESS_SIZE:
            raise ValueError("the batch is full, or the address is too long")
        cdef Outgoing* out = <Outgoing*>self._storage.base
        cdef iovec* datagram = &out.datagrams[self._datagrams]
        cdef msghdr* message
        datagram.iov_base = data.at(start, length)
        datagram.iov_len = length
        self._datagrams += 1
        if self._messages:
            message = &out.messages[self._messages - 1].msg_hdr
            if _can_extend(message, address, length, self.most_segments):
                message.msg_iovlen += 1
                _ask_for_segments(message)
                return 0
        message = &out.messages[self._messages].msg_hdr
        message.msg_name = memcpy(out.extras[self._messages].address, address.base, address.size)
        message.msg_namelen = address.size
        message.msg_iov = datagram
        message.msg_iovlen = 1
        message.msg_control = out.extras[self._messages].control
        message.msg_controllen = 0
        self._messages += 1
        return 0

    cpdef int send(self, int fd) noexcept:
        cdef mmsghdr* messages = (<Outgoing*>self._storage.base).messages + self._first
        cdef int i, datagrams = 0
        cdef int sent = _send(fd, messages, self._messages - self._first)
        if sent < 0 and errno != EAGAIN:  # retry: the error may belong to an earlier datagram
            sent = _send(fd, messages, self._messages - self._first)
        self.error = errno if sent < 0 and errno != EAGAIN else 0
        if sent < 0:
            sent = 1 if self.error else 0
        for i in range(sent):
            datagrams += messages[i].msg_hdr.msg_iovlen
        self._first += sent
        if self._first == self._messages:
            self._first = self._messages = self._datagrams = 0
        return datagrams


@cython.final
cdef class ReceiveBatch:
    def __cinit__(self):
        self.data = allocate(RECEIVE_MESSAGES * RECEIVE_SIZE)
        self._storage = zeroed(sizeof(Incoming))
        self._used = RECEIVE_MESSAGES

    cpdef int receive(self, int fd) noexcept:
        cdef Incoming* room = <Incoming*>self._storage.base
        cdef msghdr* message
        cdef timeval now
        cdef int i
        for i in range(self._used):  # the kernel has changed only these
            room.spaces[i].iov_base = self.data.base + i * RECEIVE_SIZE
            room.spaces[i].iov_len = RECEIVE_SIZE
            message = &room.messages[i].msg_hdr
            message.msg_name = room.extras[i].address
            message.msg_namelen = ADDRESS_SIZE
            message.msg_iov = &room.spaces[i]
            message.msg_iovlen = 1
            message.msg_control = room.extras[i].control
            message.msg_controllen = sizeof(room.extras[i].control)
        self._used = _receive(fd, room.messages, self._used > 0)  # after an empty read, expect only one
        if self._used:
            gettimeofday(&now, NULL)  # the clock of the kernel's stamps
            self._wall_time = _microseconds(now)
        return self._used

    cpdef int select(self, int index) except -1:
        if not 0 <= index < self._used:
            raise IndexError(f"message {index} of {self._used}")
        cdef mmsghdr* message = &(<Incoming*>self._storage.base).messages[index]
        cdef cmsghdr* control = CMSG_FIRSTHDR(&message.msg_hdr)
        cdef int segment = 0
        cdef timeval stamp
        self.waited = 0
        while control != NULL:
            if control.cmsg_level == SOL_UDP and control.cmsg_type == UDP_GRO:
                memcpy(&segment, CMSG_DATA(control), sizeof(segment))
            elif control.cmsg_level == SOL_SOCKET and control.cmsg_type == SCM_TIMESTAMP:
                memcpy(&stamp, CMSG_DATA(control), sizeof(stamp))
                self.waited = max(self._wall_time - _microseconds(stamp), 0)
            control = CMSG_NXTHDR(&message.msg_hdr, control)
        self.start = index * RECEIVE_SIZE
        self.length = message.msg_len
        self.segment = segment if segment > 0 else self.length
        return 0

    cpdef bytes source(self):
        cdef msghdr* message = &(<Incoming*>self._storage.base).messages[self.start // RECEIVE_SIZE].msg_hdr
        return (<char*>message.msg_name)[:message.msg_namelen]
