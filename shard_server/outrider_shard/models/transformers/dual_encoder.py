"""CLIP and SigLIP, which embed texts and images in one space, on transformers' code."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.models.encoder import Encoder, EncoderInput
from outrider_shard.models.model import ModelTraits

_OLD_EOS = 2  # a config with it means the vocabulary's last token, as in transformers


class DualEncoder(Encoder):
    """Each tower pools in a way of its own, so each of a sequence's tokens carries its vector."""

    def __init__(self, model: Any, positions: int) -> None:
        self._model = model
        text, vision = model.config.text_config, model.config.vision_config
        self.traits = ModelTraits(text.vocab_size, positions, can_be_captured=False)
        if model.config.model_type == "clip":
            self.hidden_size = model.config.projection_dim
            self.required_token_id = None if text.eos_token_id == _OLD_EOS else text.eos_token_id
        else:  # SigLIP reads the last position, and was trained with the padding in sight
            self.hidden_size, self.padded_tokens = text.projection_size, positions
        self.vision_info = pb.VisionInfo(
            family=model.config.model_type,
            tile_pixels=vision.image_size,
            tile_tokens=(vision.image_size // vision.patch_size) ** 2,
            image_token_id=self.required_token_id or 0,  # no tower reads it
        )

    def encode(self, batch: EncoderInput) -> Tensor:
        spans = [slice(*ends) for ends in pairwise(batch.starts.tolist())]
        texts = [span for index, span in enumerate(spans) if index not in batch.images]
        out = batch.ids.new_empty(len(batch.ids), self.hidden_size, dtype=torch.float32)
        vectors: list[Tensor] = []
        if texts:  # CLIP's attention is causal, so it does not see this padding
            ids = pad_sequence([batch.ids[span] for span in texts], batch_first=True)
            vectors += self._model.get_text_features(ids).pooler_output
        if batch.images:
            pixels = torch.cat([self._pixels(image) for image in batch.images.values()])
            vectors += self._model.get_image_features(pixels).pooler_output
        for span, vector in zip(texts + [spans[i] for i in batch.images], vectors, strict=True):
            out[span] = vector
        return out

    def head(self, hidden: Tensor) -> Tensor:
        raise TypeError("it is no classifier")

    def _pixels(self, image: pb.Media) -> Tensor:
        device, pixels = self._model.device, np.frombuffer(image.pixels, np.uint8)
        normalization = np.array([image.scales, image.offsets], np.float32)
        scales, offsets = upload(normalization, device)[:, :, None, None]
        values = upload(pixels.reshape(image.shape).copy(), device)
        return torch.addcmul(offsets, values, scales).to(self._model.dtype)
