"""The encoder cache's memory on the shard. The router decides which images it holds."""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import Ints
from outrider_shard.models.vision.image_encoder import ImageEncoder


@dataclass
class _Encoding:
    epoch: int
    stages: Generator[None, None, Tensor]
    stage_costs: deque[int]  # of those to come
    credit: int = 0  # below 0 if the last stage was more than the step had asked for

    def advance(self, cost: int) -> Tensor | None:
        """Gives the features, once they are there."""
        self.credit += cost
        try:
            while self.credit > 0 and self.stage_costs:
                self.credit -= self.stage_costs.popleft()
                next(self.stages)
            if self.credit >= 0 and not self.stage_costs:
                next(self.stages)
        except StopIteration as end:
            features: Tensor = end.value
            return features
        return None


class ImageStore:
    """Encodes images over several steps, and keeps their features by name.

    Features lie in one tensor, a slot for each token, so that a graph can read them.
    """

    def __init__(
        self, tower: ImageEncoder, tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.features = torch.empty(max(tokens, 1), tower.hidden_size, dtype=dtype, device=device)
        self.slots: dict[str, Ints] = {}
        self._tower = tower
        self._encodings: dict[str, _Encoding] = {}
        self._epoch = 0
        self.clear()

    def put(self, image: pb.Image) -> int:
        """Queues the image, and returns the cost of encoding it. Any thread may call this."""
        if len(image.shape) != 4 or not 0 < prod(image.shape) == len(image.pixels):
            raise ValueError(f"its pixels do not have the shape {image.shape}")
        costs = self._tower.layer_costs(image.shape)
        if image.epoch >= self._epoch:
            stages = self._tower.encode(image)
            self._encodings[image.name] = _Encoding(image.epoch, stages, deque(costs))
        return sum(costs)

    def clear(self) -> None:
        """The next epoch's images may have come already, and stay."""
        self.slots.clear()
        self._free = np.arange(len(self.features))

    def apply(self, step: pb.Step) -> None:
        if step.epoch != self._epoch:
            self._epoch = step.epoch
            for name, encoding in self._encodings.copy().items():
                if encoding.epoch < step.epoch:
                    del self._encodings[name]
        for name in step.dropped_images:
            self._encodings.pop(name, None)
            if name in self.slots:
                self._free = np.concatenate([self.slots.pop(name), self._free])
        for encode in step.encodes:
            if (features := self._encodings[encode.name].advance(encode.cost)) is not None:
                del self._encodings[encode.name]
                self._keep(encode.name, features)

    def _keep(self, name: str, features: Tensor) -> None:
        if len(features) > len(self._free):
            raise ValueError(f"there is no room for an image of {len(features)} tokens")
        self.slots[name] = self._free[: len(features)].copy()
        self._free = self._free[len(features) :]
        self.features[upload(self.slots[name], features.device)] = features
