"""The messages between a process and its child. A frame is a 4-byte length followed by a pickle of that length.

A call is the tuple (operation, arguments), and the first operation is "start". A reply is the fields of `Reply`.
The socket pair is private to the two processes, so no untrusted bytes are unpickled.
"""

import io
import pickle
import struct
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

FRAME_HEADER = struct.Struct("<I")
_NUMERIC_TYPE_CODES = "?bBhHiIlLqQfd"


class Reply(NamedTuple):
    """The reply to one call."""

    result: Any
    error_message: str | None
    # The monotonic time at which the child completed the call.
    finished_at: float
    # The CPU time that the child spent on the call.
    cpu_seconds: float


def _reduce_array(array: np.ndarray) -> str | tuple[Any, ...]:
    """Pickle an array of native numbers as its shape, type code and bytes. The unpickled array is read-only.

    numpy's own reducer pickles each dtype as an object, which costs more than the data of a small array.
    """
    type_code = array.dtype.char
    if type_code in _NUMERIC_TYPE_CODES:
        return np.ndarray, (array.shape, type_code, array.tobytes())
    return array.__reduce__()


def serialize_message(message: object, reducers: Mapping[type, Any]) -> bytes:
    """Return the pickle of `message`. `reducers` has additional entries for the pickler's `dispatch_table`."""
    body = io.BytesIO()
    pickler = pickle.Pickler(body, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {np.ndarray: _reduce_array, **reducers}
    pickler.dump(message)
    return body.getvalue()


def encode_frame(message: object) -> bytes:
    """Return the frame that carries `message`."""
    body = serialize_message(message, {})
    return FRAME_HEADER.pack(len(body)) + body


def encode_reply(result: object, error_message: str | None, *, cpu_time_at_start: float) -> bytes:
    """Return the frame of a `Reply` to a call that began when `time.thread_time()` was `cpu_time_at_start`."""
    return encode_frame((result, error_message, time.monotonic(), time.thread_time() - cpu_time_at_start))
