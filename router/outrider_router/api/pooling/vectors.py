"""The forms of a pooling model's outputs in JSON."""

import numpy as np

from outrider_router.engine.pooling_activations import Floats

_DIGITS = 9  # so many tell any two float32 values apart


def as_lists(vectors: Floats) -> list[list[float]]:
    """Floats that read back as the same float32, in a third fewer digits than `tolist` gives."""
    wide = vectors.astype(np.float64)
    exponents = np.floor(np.log10(np.abs(wide), out=np.zeros_like(wide), where=wide != 0))
    scales = 10.0 ** (_DIGITS - 1 - exponents)
    rows: list[list[float]] = (np.rint(wide * scales) / scales).tolist()
    return rows


def as_bytes(vectors: Floats) -> list[bytes]:
    """Little-endian float32. The JSON encoder writes bytes as base64."""
    return [row.tobytes() for row in vectors.astype("<f4", copy=False)]
