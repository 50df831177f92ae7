"""The states of mailboxes, transfers and pairs. docs/internals/states.md has the transitions."""

from enum import Enum
from typing import Final


class MailboxState(Enum):
    OPEN = 0
    CLOSING = 1  # the life is over, and the client stays to finish its sends
    DETACHED = 2  # the client is gone, and its returned sends are still on their way


class SendState(Enum):
    """Where a send's payload is. Until the send is matched or buffered, it is only a row in a table."""

    PRIVATE = 0  # in the client's private memory, from where it is copied through bounce buffers
    SHARED = 1  # in the client's shared memory, where chunks read it
    BUFFERING = 2  # on its way to the daemon's memory, in parts
    BUFFERED = 3  # in the daemon's memory; the send has returned
    SUPPLIED = 4  # all of it is in chunks; the send has returned
    DELIVERED = 5  # received, but a link may still read the shared buffer
    UNDELIVERED = 6  # the receiver is gone, but a link may still read the shared buffer
    FINISHED = 7
    WITHDRAWN = 8


class ReceiveState(Enum):
    """Where a message's payload goes. Until the message is accepted, it is only a row in a table."""

    STAGED = 0  # through bounce buffers
    IN_PLACE = 1  # to the client's shared buffer, which is still untouched
    WRITING = 2  # to the shared buffer, which already holds some of it
    REDIRECTED = 3  # some went to the shared buffer, and the rest goes through bounce buffers
    OVER = 4


class PairState(Enum):
    """The state of a pair's loan of direct links, in one of the two daemons."""

    IDLE = 0
    PROPOSED = 1  # the other daemon has yet to agree
    DIALLING = 2
    LENT = 3
    RECALLED = 4  # the sockets are shut, and the client has yet to let go
    RETURNED = 5  # the client has let go, and the other daemon has yet to say the same of its own
    ENDED = 6  # the other life is over, and the client still has the log


# Compiled code reads these aliases as C variables. Naming a member of an enum would cost a look-up.
OPEN: Final = MailboxState.OPEN
CLOSING: Final = MailboxState.CLOSING
DETACHED: Final = MailboxState.DETACHED

PRIVATE: Final = SendState.PRIVATE
SHARED: Final = SendState.SHARED
BUFFERING: Final = SendState.BUFFERING
BUFFERED: Final = SendState.BUFFERED
SUPPLIED: Final = SendState.SUPPLIED
DELIVERED: Final = SendState.DELIVERED
UNDELIVERED: Final = SendState.UNDELIVERED
FINISHED: Final = SendState.FINISHED
WITHDRAWN: Final = SendState.WITHDRAWN

STAGED: Final = ReceiveState.STAGED
IN_PLACE: Final = ReceiveState.IN_PLACE
WRITING: Final = ReceiveState.WRITING
REDIRECTED: Final = ReceiveState.REDIRECTED
OVER: Final = ReceiveState.OVER
