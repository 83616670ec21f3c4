"""Any other pooling model: transformers' unchanged code, on whole sequences."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from outrider_runtime.errors import StartupError
from outrider_shard.models.configs import read_transformers_config
from outrider_shard.models.encoder import Encoder, EncoderInput
from outrider_shard.models.model import ModelTraits
from outrider_shard.models.raw_config import unsupported
from outrider_shard.models.registry import ARCHITECTURES, ENCODERS
from outrider_shard.models.source import ModelSource
from outrider_shard.models.transformers.loading import (
    TransformersConfig,
    max_positions,
    transformers_errors,
    unknown_model_type,
)

# Those whose mask hides padding wholly, each shown by a test. In others it may reach the tokens,
# as by ConvBERT's convolutions or FNet's Fourier transform, so they get one sequence at a time.
PADDED_MODEL_TYPES = frozenset(
    {
        *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"),
        *("eurobert", "jina_embeddings_v3", "modernbert", "mpnet", "nomic_bert", "roberta"),
        *("t5", "xlm-roberta"),
    }
)
_LEAST_FILL = 0.7  # a sequence's length over that of the longest in its batch


class TransformersEncoder(Encoder):
    """A classifier pools in a way of its own, so here each of its tokens carries the logits."""

    def __init__(self, model: Any, positions: int, *, has_head: bool) -> None:
        config = model.config.get_text_config()
        self._model, self._has_head = model, has_head
        self._padding_id = getattr(config, "pad_token_id", None) or 0
        if has_head and model.config.is_encoder_decoder:
            self.required_token_id = model.config.eos_token_id
        self._can_pad = (
            model.config.model_type in PADDED_MODEL_TYPES
            and _is_transformers_own(type(model))
            and self.required_token_id is None
        )
        if "token_type_ids" in inspect.signature(model.forward).parameters:
            self.token_types = getattr(config, "type_vocab_size", 0)
        # As RoBERTa's, a table with a row for padding counts from the row after it.
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if getattr(table, "padding_idx", None) is not None:
            positions -= table.padding_idx + 1  # type: ignore[union-attr]
        self.traits = ModelTraits(config.vocab_size, positions, can_be_captured=False)
        if has_head:
            self.hidden_size = model.config.num_labels
        else:  # which not every config states
            ids = torch.arange(5, 5 + min(positions, 16), device=model.device)[None]
            with torch.no_grad():
                self.hidden_size = self._run(ids, ids * 0, ids > 0).shape[-1]

    def encode(self, batch: EncoderInput) -> Tensor:
        out = torch.zeros(
            len(batch.ids), self.hidden_size, dtype=torch.float32, device=batch.ids.device
        )
        spans = [range(*ends) for ends in pairwise(batch.starts.tolist()) if ends[0] < ends[1]]
        for group in self._groups(spans):
            starts, stops = batch.ids.new_tensor([[one.start, one.stop] for one in group]).T
            indices = starts[:, None] + torch.arange(len(group[0]), device=starts.device)
            mask = indices < stops[:, None]
            indices *= mask
            ids = batch.ids[indices].where(mask, self._padding_id)
            result = self._run(ids, batch.token_types[indices] * mask, mask)
            out[indices[mask]] = result[mask].float()
        return out

    def head(self, hidden: Tensor) -> Tensor:
        return hidden

    def _groups(self, spans: Sequence[range]) -> Iterator[list[range]]:
        """Of sequences of similar length, each with its longest first."""
        group: list[range] = []
        for span in sorted(spans, key=len, reverse=True):
            if group and not (self._can_pad and len(span) >= _LEAST_FILL * len(group[0])):
                yield group
                group = []
            group.append(span)
        if group:
            yield group

    def _run(self, ids: Tensor, token_types: Tensor, mask: Tensor) -> Tensor:
        """[sequences, length] to [sequences, length, hidden_size]."""
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if self.token_types:
            inputs["token_type_ids"] = token_types
        result: Tensor = self._model(**inputs)[0]
        return result[:, None].expand(-1, ids.shape[1], -1) if self._has_head else result


def read_encoder_config(source: ModelSource, reason: str, *, has_head: bool) -> TransformersConfig:
    """Needs no weights. `reason` says why the model is not native."""
    name = (source.raw_config.get("architectures") or [source.raw_config.get("model_type")])[0]
    with transformers_errors(reason):
        hf_config, model_class = _config_and_class(source, name, has_head)
        if (taken := model_class.main_input_name) != "input_ids":
            raise unsupported(name, f"its input is not text but {taken}")
        kind = source.raw_config.get("position_embedding_type") or "absolute"
        is_ignored = not hasattr(type(hf_config), "position_embedding_type")
        if kind != "absolute" and is_ignored and _is_transformers_own(model_class):
            raise StartupError(
                f"config.json sets position_embedding_type to {kind!r}, which transformers' "
                f"{model_class.__name__} would ignore"
            )
        positions = max_positions(hf_config.get_text_config(), source)
        with torch.device("meta"):
            meta_model = model_class._from_config(hf_config)
    return TransformersConfig(hf_config, meta_model, positions)


def _config_and_class(source: ModelSource, name: str, has_head: bool) -> tuple[Any, Any]:
    """Custom code from the model's folder runs if transformers lacks its architecture.

    It also does under a native family's name: gte-Qwen2's makes that decoder bidirectional.
    """
    raw = source.raw_config
    is_known = raw.get("model_type") in transformers.CONFIG_MAPPING
    auto_class = "AutoModelForSequenceClassification" if has_head else "AutoModel"
    custom = (raw.get("auto_map") or {}).get(auto_class)
    is_borrowed = raw.get("model_type") in (*ARCHITECTURES, *ENCODERS)
    if custom and (is_borrowed or not (is_known and hasattr(transformers, name))):
        if not source.config.model.trust_remote_code:
            raise StartupError(f"{name} has code of its own, which needs --trust-remote-code")
        hf_config = read_transformers_config(source.folder, trust_remote_code=True)
        return hf_config, get_class_from_dynamic_module(custom, source.folder)
    if not is_known:
        raise unknown_model_type(name, raw)
    hf_config = read_transformers_config(source.folder)
    if has_head:
        mapping = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    elif type(hf_config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:  # of T5, its encoder
        mapping = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    else:
        mapping = transformers.MODEL_MAPPING
    found: Any = mapping.get(type(hf_config), None)
    if found is None:
        raise unsupported(name, f"transformers has no {auto_class} for it")
    if isinstance(found, tuple):  # as for Funnel
        found = next((one for one in found if one.__name__ == name), found[0])
    return hf_config, found


def _is_transformers_own(model_class: type) -> bool:
    return model_class.__module__.startswith("transformers.")
