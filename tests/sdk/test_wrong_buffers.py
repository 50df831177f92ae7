"""A wrong buffer raises. It never crashes the interpreter."""

import ctypes
import pickle

import numpy as np
import pytest

OBJECTS = np.array([{}, []], object)
HOLDERS = {
    "array": OBJECTS,
    "record": np.zeros(2, [("number", "f8"), ("inner", [("object", "O")])]),
    "record with a date": np.zeros(2, [("date", "M8[s]"), ("object", "O")]),
    "memoryview": memoryview(OBJECTS),
    "cast memoryview": memoryview(OBJECTS).cast("B"),
    "pickle buffer": pickle.PickleBuffer(OBJECTS),
    "ctypes": (ctypes.py_object * 2)({}, []),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_references_to_objects_are_neither_sent_nor_overwritten(blocking_pair, kind):
    sender, receiver = blocking_pair
    with pytest.raises(TypeError, match="Python objects"):
        sender.isend(receiver.address, HOLDERS[kind])
    with pytest.raises(TypeError, match="Python objects"):
        receiver.irecv_into(HOLDERS[kind])


@pytest.mark.parametrize("dtype", ["M8[s]", [("O", "i8")]])
def test_dates_and_fields_named_like_objects_are_buffers(blocking_pair, dtype):
    sender, receiver = blocking_pair
    sent, room = np.arange(3).view(dtype), np.zeros(3, dtype)
    sender.send(receiver.address, sent)
    receiver.recv_into(room)
    assert (room == sent).all()


def test_a_released_view_is_refused(blocking_pair):
    sender, receiver = blocking_pair
    view = sender.alloc(8)
    view.release()
    with pytest.raises(ValueError, match="released"):
        sender.isend(receiver.address, view)
    with pytest.raises(ValueError, match="released"):
        sender.irecv_into(view)


def test_a_buffer_in_use_can_be_neither_resized_nor_released(blocking_pair):
    sender, receiver = blocking_pair
    array, view = bytearray(4), receiver.alloc(4)
    requests = [receiver.irecv_into(array), receiver.irecv_into(view)]
    for spoil in (array.clear, view.release):
        with pytest.raises(BufferError):
            spoil()
        sender.send(receiver.address, b"safe")
    receiver.wait_all(requests)
    assert array == view == b"safe"
