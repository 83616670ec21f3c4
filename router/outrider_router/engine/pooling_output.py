"""What a caller of `AsyncEngine.pool` gets."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt


class PoolingOutput(NamedTuple):
    """A vector for each input of a `PoolingRequest`, in their order."""

    values: npt.NDArray[np.float32]  # [inputs, PoolingInfo.output_size], finite
    token_counts: list[int]  # after truncation, with the prompt and the special tokens
    cached_tokens: int = 0  # of all of them
