"""What turns a pooling model's outputs into unit vectors or probabilities."""

import numpy as np
import numpy.typing as npt

from outrider_proto import generate_pb2 as pb

Floats = npt.NDArray[np.floating]


def activate(values: Floats, activation: "pb.PoolingInfo.Activation") -> Floats:
    """Row by row, and in the type of `values`."""
    match activation:
        case pb.PoolingInfo.ACTIVATION_NORMALIZE:
            return normalized(values)
        case pb.PoolingInfo.ACTIVATION_SIGMOID:
            return sigmoid(values).astype(values.dtype)
        case pb.PoolingInfo.ACTIVATION_SOFTMAX:
            return softmax(values).astype(values.dtype)
        case pb.PoolingInfo.ACTIVATION_TANH:
            return np.tanh(values)
    return values


def normalized(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.sqrt(np.vecdot(vectors, vectors)).clip(1e-12)[..., None]
    return unit


def sigmoid(logits: Floats) -> Floats:
    """In float64, so that large logits keep their order."""
    probabilities: Floats = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
    return probabilities


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    probabilities: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities
