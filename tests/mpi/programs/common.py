import contextlib

from mpi4py import MPI


@contextlib.contextmanager
def raises(error_class):
    try:
        yield
    except MPI.Exception as error:
        assert error.Get_error_class() == error_class, error
    else:
        raise AssertionError(f"expected {MPI.Get_error_string(error_class)}")


@contextlib.contextmanager
def refused(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"expected {kind.__name__}")


def ring(comm):
    """The ranks before and after this one."""
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def pattern(size, seed):
    """Bytes that differ with the seed and with their position."""
    cycle = bytes((seed * 31 + index) % 256 for index in range(251))
    return (cycle * (size // 251 + 1))[:size]
