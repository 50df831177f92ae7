"""The interface of `mpi4py.MPI`, on the fabric. Importing it joins the job. See docs/reference/mpi4py.md."""

# ruff: noqa: F401, F403
from nodefabric.MPI import _basic_types, _world
from nodefabric.MPI._buffer import (
    BOTTOM,
    BUFFER_AUTOMATIC,
    IN_PLACE,
    Aint_add,
    Aint_diff,
    Alloc_mem,
    BottomType,
    BufferAutomaticType,
    Free_mem,
    Get_address,
    InPlaceType,
    buffer,
)
from nodefabric.MPI._buffered import Attach_buffer, Detach_buffer, Flush_buffer
from nodefabric.MPI._comm import COMM_NULL, Comm, _comm_lock, _comm_lock_table
from nodefabric.MPI._constants import *
from nodefabric.MPI._datatype import DATATYPE_NULL, Datatype
from nodefabric.MPI._errhandler import (
    ERRHANDLER_NULL,
    ERRORS_ABORT,
    ERRORS_ARE_FATAL,
    ERRORS_RETURN,
    Errhandler,
)
from nodefabric.MPI._error_classes import *
from nodefabric.MPI._errors import (
    Add_error_class,
    Add_error_code,
    Add_error_string,
    Get_error_class,
    Get_error_string,
    Remove_error_class,
    Remove_error_code,
    Remove_error_string,
)
from nodefabric.MPI._errors import Error as _Error
from nodefabric.MPI._generalized import Grequest
from nodefabric.MPI._group import GROUP_EMPTY, GROUP_NULL, Group
from nodefabric.MPI._info import INFO_ENV, INFO_NULL, Info
from nodefabric.MPI._intercomm import Intercomm
from nodefabric.MPI._message import MESSAGE_NO_PROC, MESSAGE_NULL, Message
from nodefabric.MPI._mpi4py_hooks import _set_abort_status, _typealign, _typecode
from nodefabric.MPI._op import (
    BAND,
    BOR,
    BXOR,
    LAND,
    LOR,
    LXOR,
    MAX,
    MAXLOC,
    MIN,
    MINLOC,
    NO_OP,
    OP_NULL,
    PROD,
    REPLACE,
    SUM,
    Op,
)
from nodefabric.MPI._pickle import Pickle, pickle
from nodefabric.MPI._predefined import *
from nodefabric.MPI._request import REQUEST_NULL, Prequest, Request
from nodefabric.MPI._shapes import Compute_dims
from nodefabric.MPI._status import Status
from nodefabric.MPI._topology import Cartcomm, Distgraphcomm, Graphcomm, Intracomm, Topocomm
from nodefabric.MPI._unsupported import (
    FILE_NULL,
    SESSION_NULL,
    WIN_NULL,
    Close_port,
    File,
    Get_hw_resource_info,
    Iflush_buffer,
    Lookup_name,
    Open_port,
    Publish_name,
    Register_datarep,
    Session,
    Unpublish_name,
    Win,
)
from nodefabric.MPI._world import (
    COMM_SELF,
    COMM_WORLD,
    Finalize,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Init,
    Init_thread,
    Is_finalized,
    Is_initialized,
    Is_thread_main,
    Pcontrol,
    Query_thread,
    Wtick,
    Wtime,
    get_vendor,
)

Exception = _Error
memory = buffer
# Private in mpi4py, but many programs look up an array's datatype in it.
_typedict = {code: Datatype.fromcode(code) for code in _basic_types.BY_CODE}

_world.start_as_configured()
