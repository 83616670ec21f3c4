"""The `MediaEncoder` around transformers' `get_image_features`."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil, prod
from typing import Any

import numpy as np
import torch

from outrider_proto import generate_pb2 as pb
from outrider_proto.arrays import from_array, to_array
from outrider_runtime.model_processor import ModelProcessor
from outrider_shard.device.errors import DEVICE_ERRORS
from outrider_shard.errors import UnsupportedError
from outrider_shard.models.source import ModelSource
from outrider_shard.models.vision.base import Layerwise
from outrider_shard.models.vision.transformers.checking import check_inputs
from outrider_shard.models.vision.transformers.model import TowerModel
from outrider_shard.models.vision.transformers.stepping import LayerStepper

# Height and width. A processor picks its grid of tiles by the picture's shape.
_LARGE_SIZES = ((4096, 4096), (3072, 4096), (2048, 4096), (1024, 4096))


class TransformersEncoder:
    """Takes what the model's processor made. `UnsupportedError` if it would be wrong."""

    def __init__(self, source: ModelSource, dtype: torch.dtype, token_macs: int) -> None:
        """`token_macs` is how many multiply-adds the decoder spends on a token."""
        with _refusing("its processor does not load"):
            processor = ModelProcessor(source.folder)
        with _refusing("transformers cannot run its vision tower"):
            self._model = model = TowerModel(source, dtype)
            attends_both_ways = check_inputs(model, processor)
            config = model.whole.config
            pictures = (processor.blank(*size) for size in _LARGE_SIZES)
            largest = max(pictures, key=lambda one: len(one.token_ids))
            self._patch_values = 3 * int(np.max(config.vision_config.patch_size)) ** 2
        max_tokens = largest.token_ids.count(config.image_token_id)
        whole = _bidirectional_limit(config.text_config, max_tokens) if attends_both_ways else 0
        self.feature_size, self._token_macs = model.hidden_size, token_macs
        self._largest = largest.arrays
        layers = model.layers()
        self._stepper = LayerStepper(layers, source.device)
        self._weight_counts = [sum(map(torch.numel, layer.parameters())) for layer in layers]
        self.info = pb.VisionInfo(
            family=config.model_type,
            image_token_id=config.image_token_id,
            processor=pb.ProcessorInfo(
                needs_torch=processor.needs_torch,
                placeholder=processor.placeholder,
                max_tokens=max_tokens,
                tiles_only_lone_pictures=processor.tiles_only_lone_pictures,
                max_bidirectional_tokens=whole,
                **processor.frame._asdict(),
            ),
        )

    def costs(self, item: pb.Media) -> list[int]:
        """The largest tensor is taken for the pixels. Attention is left out."""
        return self._layer_costs(max(prod(one.shape) for one in item.tensors.values()))

    def _layer_costs(self, pixel_values: int) -> list[int]:
        patches = pixel_values / self._patch_values
        return [max(ceil(patches * n / self._token_macs), 1) for n in self._weight_counts] or [1]

    def encode(self, item: pb.Media) -> Layerwise:
        arrays = {name: from_array(one) for name, one in item.tensors.items()}
        features = yield from self._stepper.run(lambda: self._model.features(arrays))
        if not self._weight_counts:
            yield
        return features[: item.kept_features or None]

    def largest(self, modality: str, tokens: int) -> pb.Media:
        return pb.Media(tensors={name: to_array(one) for name, one in self._largest.items()})


def _bidirectional_limit(text: Any, image_tokens: int) -> int:
    """transformers lets such a prompt see past a sliding window, and our kernels do not."""
    limit: int = getattr(text, "sliding_window", None) or text.max_position_embeddings
    if image_tokens >= limit:
        raise UnsupportedError(f"an image fills the {limit} tokens that can attend both ways")
    return limit


@contextmanager
def _refusing(reason: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, *DEVICE_ERRORS):
        raise
    except Exception as error:  # transformers raises many types
        cause = " ".join(str(error).split())
        raise UnsupportedError(f"{reason} ({type(error).__name__}: {cause})") from error
