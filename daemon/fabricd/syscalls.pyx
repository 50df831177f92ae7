"""The system calls of the pump, of TCP links and of lent sockets, without a Python object per call."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memmove, memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, itimerspec, timespec
from posix.uio cimport iovec
from posix.unistd cimport close

from fabric_core.native.memory cimport Memory, allocate

cdef extern from "<sys/epoll.h>" nogil:
    enum: EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL, EPOLLIN, EPOLLOUT
    const unsigned EPOLLET
    int epoll_create1(int)
    int epoll_ctl(int, int, int, epoll_event*)
    int epoll_wait(int, epoll_event*, int, int)

cdef extern from "<sys/timerfd.h>" nogil:
    enum: TFD_CLOEXEC, TFD_NONBLOCK, TFD_TIMER_ABSTIME
    int timerfd_create(int, int)
    int timerfd_settime(int, int, const itimerspec*, itimerspec*)

cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_DONTWAIT, MSG_NOSIGNAL, SHUT_RDWR, SOL_SOCKET, SO_LINGER
    ctypedef unsigned socklen_t
    struct linger:
        int l_onoff, l_linger
    struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen
    ssize_t sendmsg(int, const msghdr*, int)
    ssize_t recvmsg(int, msghdr*, int)
    ssize_t c_send "send"(int, const void*, size_t, int)
    ssize_t recv(int, void*, size_t, int)
    int getsockopt(int, int, int, void*, socklen_t*)
    int setsockopt(int, int, int, const void*, socklen_t)
    int shutdown(int, int)

cdef extern from "<netinet/tcp.h>":
    enum: SOL_TCP, TCP_INFO

cdef struct Reading:
    int fd
    socklen_t size
    timespec time
    char info[256]


cdef int _checked(int result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


@cython.final
cdef class Poller:
    def __cinit__(self):
        self.fd = self.timer = -1
        self.fd = _checked(epoll_create1(EPOLL_CLOEXEC))
        self.timer = _checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK))
        self.watch(self.timer, False, False, True)

    def __dealloc__(self):
        close(self.fd)
        close(self.timer)

    cpdef int watch(self, int fd, bint known, bint writable, bint edge) except -1:
        cdef epoll_event event
        memset(&event, 0, sizeof(event))
        event.events = EPOLLIN | (EPOLLOUT if writable else 0) | (EPOLLET if edge else 0)
        event.data.fd = fd
        return _checked(epoll_ctl(self.fd, EPOLL_CTL_MOD if known else EPOLL_CTL_ADD, fd, &event))

    cpdef int unwatch(self, int fd) noexcept:
        return epoll_ctl(self.fd, EPOLL_CTL_DEL, fd, NULL)

    cpdef int poll(self, bint wait) noexcept:
        cdef int count = epoll_wait(self.fd, self._events, 128, -1 if wait else 0)
        return max(count, 0)

    cpdef int ready(self, int index) noexcept:
        return self._events[index & 127].data.fd

    cpdef bint readable(self, int index) noexcept:
        return self._events[index & 127].events != EPOLLOUT  # an error counts too: the read reports it

    cpdef bint writable(self, int index) noexcept:
        return self._events[index & 127].events & EPOLLOUT != 0

    cpdef int set_timer(self, int64_t when) noexcept:
        cdef itimerspec setting
        memset(&setting, 0, sizeof(setting))
        setting.it_value.tv_sec = when // 1000000
        setting.it_value.tv_nsec = when % 1000000 * 1000 + 1
        return timerfd_settime(self.timer, TFD_TIMER_ABSTIME, &setting, NULL)


@cython.final
cdef class Gather:
    cpdef bint full(self) noexcept:
        return self._count > 62

    cpdef int add(self, Memory memory, int64_t start, int64_t length) except -1:
        cdef char* base = memory.at(start, length)
        cdef iovec* last = &self._spans[max(self._count - 1, 0)]
        if self._count and <char*>last.iov_base + last.iov_len == base:
            last.iov_len += length
        elif self._count == 64:
            raise OverflowError("too many spans")
        else:
            self._spans[self._count] = iovec(base, length)
            self._count += 1
        self.size += length
        return 0

    cpdef int64_t send(self, int fd) except -1:
        cdef msghdr message
        cdef ssize_t sent
        if self._count == 1:
            sent = c_send(fd, self._spans[0].iov_base, self._spans[0].iov_len, MSG_DONTWAIT | MSG_NOSIGNAL)
        else:
            memset(&message, 0, sizeof(message))
            message.msg_iov = self._spans
            message.msg_iovlen = self._count
            sent = sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
        if sent < 0:
            return 0 if errno in (EAGAIN, EINTR) else _checked(-1)
        self.size -= sent
        cdef size_t left = sent
        cdef int done = 0
        while done < self._count and left >= self._spans[done].iov_len:
            left -= self._spans[done].iov_len
            done += 1
        self._count -= done
        if self._count:
            memmove(self._spans, self._spans + done, self._count * sizeof(iovec))
            self._spans[0].iov_base = <char*>self._spans[0].iov_base + left
            self._spans[0].iov_len -= left
        return sent

    cpdef Memory take(self):
        cdef Memory copy = allocate(self.size)
        cdef char* at = copy.base
        for i in range(self._count):
            memcpy(at, self._spans[i].iov_base, self._spans[i].iov_len)
            at += self._spans[i].iov_len
        self._count = self.size = 0
        return copy


cpdef int64_t scatter(
    int fd, Memory first, int64_t first_at, int64_t first_length, Memory rest, int64_t rest_at, int64_t rest_length
) except -2:
    cdef iovec spans[2]
    cdef msghdr message
    cdef ssize_t count
    spans[1] = iovec(rest.at(rest_at, rest_length), rest_length)
    if first_length:
        spans[0] = iovec(first.at(first_at, first_length), first_length)
        memset(&message, 0, sizeof(message))
        message.msg_iov = spans
        message.msg_iovlen = 2
        count = recvmsg(fd, &message, MSG_DONTWAIT)
    else:
        count = recv(fd, spans[1].iov_base, rest_length, MSG_DONTWAIT)
    if count < 0 and errno not in (EAGAIN, EINTR):
        _checked(-1)
    return count


cpdef int wake_client(int fd) noexcept:
    cdef char byte = 0
    return c_send(fd, &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL)


def inspect_sockets(list fds, int closing, size_t size):
    cdef int index, count = len(fds)
    cdef linger reset = linger(1, 0)
    cdef bytearray room = bytearray(count * sizeof(Reading))  # zeroed: an old kernel fills in less
    cdef Reading* each = <Reading*><char*>room
    size = min(size, sizeof(each.info))
    for index in range(count):
        each[index].fd, each[index].size = fds[index], size
    with nogil:  # once for all sockets: taking the GIL back from a busy pump is slow
        for index in range(count):
            getsockopt(each[index].fd, SOL_TCP, TCP_INFO, each[index].info, &each[index].size)
            clock_gettime(CLOCK_MONOTONIC, &each[index].time)
            if index < closing:
                setsockopt(each[index].fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset))
                shutdown(each[index].fd, SHUT_RDWR)
                close(each[index].fd)
    return [
        (each[index].time.tv_sec * 1000000 + each[index].time.tv_nsec // 1000, each[index].info[:size])
        for index in range(count)
    ]
