"""Arithmetic on a pooling model's outputs, and their forms in JSON."""

from typing import TypeVar

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.floating]
_Float = TypeVar("_Float", bound=np.floating)

_DIGITS = 9  # so many tell any two float32 values apart


def normalized(vectors: npt.NDArray[_Float]) -> npt.NDArray[_Float]:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    unit: npt.NDArray[_Float] = vectors / np.maximum(norms, 1e-12)
    return unit


def sigmoid(logits: Floats) -> Floats:
    """In float64, so that large logits keep their order."""
    probabilities: Floats = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
    return probabilities


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    probabilities: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities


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
