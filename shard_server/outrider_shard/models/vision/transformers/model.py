"""transformers' multimodal model, with its real tower and a language model that has no layers."""

import inspect
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from outrider_kernels.transfer import upload
from outrider_runtime.model_processor import Arrays
from outrider_shard.errors import UnsupportedError
from outrider_shard.models.configs import read_transformers_config
from outrider_shard.models.source import ModelSource
from outrider_shard.models.transformers.loading import TransformersConfig, from_tensors
from outrider_shard.models.transformers.stored_names import StoredNames

_VOCABULARY = 251  # its embeddings are random, and only have to tell tokens apart


class TowerModel:
    """What is left of the language model is there to show what the real one would be given."""

    def __init__(self, source: ModelSource, dtype: torch.dtype) -> None:
        self.device, self.dtype = source.device, dtype
        config = _without_text_layers(read_transformers_config(source.folder))
        model_class: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        with torch.device("meta"):
            meta_model = model_class._from_config(deepcopy(config))
        text_names = _text_weights(meta_model)
        tensors = {}
        if checkpoint := source.checkpoint(dtype):
            stored = StoredNames(meta_model, checkpoint).tensors
            if any(name not in (*stored, *text_names) for name, _ in meta_model.named_parameters()):
                raise UnsupportedError("its checkpoint lacks the vision tower's weights")
            found = [one for name in stored.keys() - text_names for one in stored[name]]
            if any(one.is_quantized for one in found):
                raise UnsupportedError("its vision tower is quantized, and is not a native one")
            tensors = {one.key: checkpoint.peek(one.key) for one in found}
        checked = TransformersConfig(config, meta_model, 0)
        self.whole = from_tensors(checked, source, dtype, tensors, text_names)
        self.whole.to(source.device).eval().requires_grad_(False)
        self.whole.get_input_embeddings().register_forward_pre_hook(
            lambda _, arguments: arguments[0] % _VOCABULARY
        )
        base = self.whole.base_model
        self._owner = base if hasattr(base, "get_image_features") else self.whole
        self._argument_names = inspect.signature(self._owner.get_image_features).parameters.keys()
        self.hidden_size: int = config.text_config.hidden_size

    def layers(self) -> list[nn.Module]:
        """The tower's: the items of each outermost list of modules."""
        lists = {n: m for n, m in self.whole.named_modules() if isinstance(m, nn.ModuleList)}
        outermost = [n for n in lists if not any(n.startswith(f"{other}.") for other in lists)]
        return [layer for name in outermost for layer in lists[name]]

    def on_device(self, arrays: Arrays) -> dict[str, Tensor]:
        tensors = {name: upload(array.copy(), self.device) for name, array in arrays.items()}
        return {n: t.to(self.dtype) if t.is_floating_point() else t for n, t in tensors.items()}

    def features(self, arrays: Arrays) -> Tensor:
        """[tokens, the decoder's hidden size]"""
        taken = {name: one for name, one in arrays.items() if name in self._argument_names}
        output = self._owner.get_image_features(**self.on_device(taken), return_dict=True)
        pieces = [found] if isinstance(found := output.pooler_output, Tensor) else found
        return torch.cat([one.reshape(-1, self.hidden_size) for one in pieces]).to(self.dtype)


def _without_text_layers(config: Any) -> Any:
    for holder in (config, config.text_config):
        vars(holder).pop("quantization_config", None)
    vars(config.text_config).update(num_hidden_layers=0, vocab_size=_VOCABULARY, pad_token_id=None)
    return config


def _text_weights(model: Any) -> tuple[str, ...]:
    parts = (model.get_decoder(), model.get_output_embeddings())
    of_text = {id(weight) for part in parts for weight in part.state_dict(keep_vars=True).values()}
    return tuple(n for n, one in model.state_dict(keep_vars=True).items() if id(one) in of_text)
