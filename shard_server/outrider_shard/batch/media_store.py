"""The encoder cache's memory on the shard. The router decides which items it holds."""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import Ints
from outrider_shard.models.vision.base import MediaEncoder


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


class MediaStore:
    """Encodes media items over several steps, and keeps their features by name.

    Features lie in one tensor, a slot for each token, so that a graph can read them.
    """

    def __init__(
        self, tower: MediaEncoder, tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.features = torch.empty(max(tokens, 1), tower.feature_size, dtype=dtype, device=device)
        self.slots: dict[str, Ints] = {}
        self._tower = tower
        self._encodings: dict[str, _Encoding] = {}
        self._epoch = 0
        self.clear()

    def put(self, item: pb.Media) -> int:
        """Queues the item, and returns the cost of encoding it. Any thread may call this."""
        costs = self._tower.costs(item)
        if item.epoch >= self._epoch:
            stages = self._tower.encode(item)
            self._encodings[item.name] = _Encoding(item.epoch, stages, deque(costs))
        return sum(costs)

    def warm_up(self, item: pb.Media, kept_tokens: int) -> None:
        """Encodes it at once, and keeps that many copies of a feature under its name."""
        costs = self._tower.costs(item)
        features = _Encoding(0, self._tower.encode(item), deque(costs)).advance(sum(costs))
        assert features is not None
        self._keep(item.name, features[:1].expand(kept_tokens, -1))

    def clear(self) -> None:
        """The next epoch's items may have come already, and stay."""
        self.slots.clear()
        self._free = np.arange(len(self.features))

    def apply(self, step: pb.Step) -> None:
        if step.epoch != self._epoch:
            self._epoch = step.epoch
            for name, encoding in self._encodings.copy().items():
                if encoding.epoch < step.epoch:
                    del self._encodings[name]
        for name in step.dropped_media:
            self._encodings.pop(name, None)
            if name in self.slots:
                self._free = np.concatenate([self.slots.pop(name), self._free])
        for encode in step.encodes:
            if (features := self._encodings[encode.name].advance(encode.cost)) is not None:
                del self._encodings[encode.name]
                self._keep(encode.name, features)

    def _keep(self, name: str, features: Tensor) -> None:
        if len(features) > len(self._free):
            raise ValueError(f"there is no room for an item of {len(features)} tokens")
        self.slots[name] = self._free[: len(features)].copy()
        self._free = self._free[len(features) :]
        self.features[upload(self.slots[name], features.device)] = features
