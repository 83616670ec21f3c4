"""NumPy arrays as messages."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider_proto import generate_pb2 as pb


def to_array(values: NDArray[Any]) -> pb.Array:
    return pb.Array(content=values.tobytes(), shape=values.shape, dtype=values.dtype.str)


def from_array(array: pb.Array) -> NDArray[Any]:
    """A copy, which may be written to."""
    return np.frombuffer(array.content, array.dtype).reshape(array.shape).copy()
