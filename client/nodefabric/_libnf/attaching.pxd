from libc.stdint cimport int64_t, uint8_t

from nodefabric._libnf.core cimport nf_config

cdef extern from "control/attachment.h" nogil:
    ctypedef bint bool
    struct packed_ "packed":
        const uint8_t* at
        const uint8_t* end
    struct control:
        int64_t patience
        int socket
        char* path
        char* cause
        packed_ message
    struct membership:
        pass
    struct attachment:
        membership membership
        control control
        nf_config config
        char* address
    enum control_event: CONTROL_REPLY, CONTROL_WHY
    ctypedef bool (*interruption)() noexcept
    void control_init(control*, int64_t, interruption)
    const char* control_named_socket()
    int control_find(control*)
    int control_connect(control*, const char*)
    int control_send(control*, const void*, size_t)
    int control_receive(control*)
    int control_take_fd(control*)
    void control_hang_up(control*)
    void control_close(control*)
    int control_lacks_fds(control*)
    void attachment_init(attachment*, int64_t, interruption)
    void membership_find(membership*, const char*, int64_t)
    int attachment_open(attachment*, const char*)
    int attachment_receive(attachment*, control_event*)
    void attachment_close(attachment*)
    void attachment_free(attachment*)

cdef extern from "control/rank.h":
    struct strings:
        char* text
        size_t size
    struct rank_info:
        char* job
        char* root
        char* problem
        int64_t rank, size
        bint root_is_host, spread, alone
    void rank_info_find(rank_info*, strings, bint)
    const char* rank_variable(size_t)
