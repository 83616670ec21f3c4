"""Loads a model with transformers: its config, its class and its weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from outrider_runtime.errors import StartupError
from outrider_shard.device.errors import DEVICE_ERRORS
from outrider_shard.layers.rope_settings import apply_rope_scaling, rope_switches, settings_by_key
from outrider_shard.models.configs import read_transformers_config
from outrider_shard.models.raw_config import unsupported
from outrider_shard.models.source import ModelSource

_LENGTH_SETTINGS = (
    *("max_position_embeddings", "max_seq_len", "seq_length", "context_length"),
    "max_target_positions",
)
_UNSTATED_POSITIONS = 4096
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM")

log = logging.getLogger(__name__)


class TransformersConfig(NamedTuple):
    """What the transformers backend derives from a model's config."""

    hf_config: Any
    meta_model: Any  # without weights, on the meta device
    positions: int


def read_model_config(source: ModelSource, reason: str) -> TransformersConfig:
    """Needs no weights. `reason` says why the model is not native."""
    with transformers_errors(reason):
        hf_config, model_class = _config_and_class(source)
        for holder in (hf_config, hf_config.get_text_config(decoder=True)):
            if hasattr(holder, "quantization_config"):  # our layers read such weights
                del holder.quantization_config
        positions = max_positions(hf_config.get_text_config(decoder=True), source)
        with torch.device("meta"):
            meta_model = model_class._from_config(deepcopy(hf_config))
    return TransformersConfig(hf_config, meta_model, positions)


@contextmanager
def transformers_errors(reason: str) -> Iterator[None]:
    """Turns whatever transformers raises into a `StartupError`."""
    try:
        yield
    except (StartupError, *DEVICE_ERRORS):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise StartupError(f"transformers cannot run the model ({reason}): {cause}") from error


def _config_and_class(source: ModelSource) -> tuple[Any, Any]:
    """Custom code from the model's folder runs only if transformers lacks its architecture."""
    raw = source.raw_config
    name, auto_map = (raw.get("architectures") or [None])[0], raw.get("auto_map") or {}
    is_known = raw.get("model_type") in transformers.CONFIG_MAPPING
    model_class = getattr(transformers, str(name), None) if is_known else None
    if model_class is None and (
        custom := next(filter(None, map(auto_map.get, _AUTO_CLASSES)), None)
    ):
        if not source.config.model.trust_remote_code:
            raise StartupError(f"{name} has code of its own, which needs --trust-remote-code")
        hf_config = read_transformers_config(source.folder, trust_remote_code=True)
        return hf_config, get_class_from_dynamic_module(custom, source.folder)
    if not is_known:
        raise unknown_model_type(name, raw)
    hf_config = read_transformers_config(source.folder)
    return hf_config, _text_generating_class(hf_config, model_class, name or hf_config.model_type)


def unknown_model_type(name: object, raw_config: dict[str, Any]) -> StartupError:
    return StartupError(
        f"unsupported architecture {name}: transformers {transformers.__version__} does not "
        f"know the model_type {raw_config.get('model_type')!r}; a newer version may"
    )


def _text_generating_class(hf_config: Any, named: Any, name: str) -> Any:
    """`named` is the class that config.json names, if transformers has it."""
    if hf_config.is_encoder_decoder:
        model_class: Any = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING.get(
            type(hf_config), None
        )
    else:
        model_class = named or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(hf_config), None)
    if (taken := getattr(model_class or named, "main_input_name", "input_ids")) != "input_ids":
        raise unsupported(name, f"its input is not text but {taken}")
    if model_class is None or not model_class.can_generate():
        raise unsupported(name, "it does not generate text from text")
    has_decoder = hf_config.is_encoder_decoder or getattr(hf_config, "is_decoder", True)
    if type(hf_config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not has_decoder:
        raise unsupported(name, "it is an encoder, whose tokens see later ones")
    return model_class


def max_positions(hf_config: Any, source: ModelSource) -> int:
    """The context length: transformers has one RoPE table for all rows, so it must not change."""
    if source.config.model.rope_scaling == "dynamic":
        raise StartupError("--rope-scaling dynamic needs a native family")
    known = {"default", *transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS}
    for rope in settings_by_key(hf_config).values():
        if rope["rope_type"] not in known and not source.raw_config.get("auto_map"):
            raise StartupError(
                f"config.json sets the RoPE type {rope['rope_type']!r}, which is unknown"
            )
    stated = (getattr(hf_config, name, None) or 0 for name in _LENGTH_SETTINGS)
    length = next((n for n in stated if n > 0), _UNSTATED_POSITIONS)
    positions = apply_rope_scaling(hf_config, source.config.model, length)
    usable = min([positions, *(switch.tokens for switch in rope_switches(hf_config))])
    if usable < positions:
        log.warning("the context is cut to %d tokens, beyond which RoPE's angles change", usable)
    return usable


def build_model(
    checked: TransformersConfig,
    source: ModelSource,
    dtype: torch.dtype,
    unused: tuple[str, ...] = (),
) -> Any:
    """All on transformers' own layers, on the device. `unused` is as in `from_tensors`."""
    if checkpoint := source.checkpoint(dtype):
        model = from_tensors(checked, source, dtype, checkpoint.as_stored(), unused)
        return model.to(source.device).eval()
    torch.manual_seed(0)
    with source.device:
        return checked.meta_model._from_config(checked.hf_config, dtype=dtype).eval()


def from_tensors(
    checked: TransformersConfig,
    source: ModelSource,
    dtype: torch.dtype,
    tensors: dict[str, Tensor],
    unused: tuple[str, ...] = (),
) -> Any:
    """On the host. With --load-format dummy, the weights that `tensors` lacks are random.

    Those whose names begin as one of `unused` may always be missing.
    """
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would print a table of what is checked below
    torch.manual_seed(0)
    model, report = type(checked.meta_model).from_pretrained(
        None,
        config=deepcopy(checked.hf_config),
        state_dict=tensors,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    missing = [name for name in report["missing_keys"] if not name.startswith(unused)]
    if missing and source.config.model.load_format != "dummy":
        raise StartupError(f"the weight {min(missing)} is missing from {source.weights_folder}")
    for name, found, implied in report["mismatched_keys"]:
        raise StartupError(
            f"the weight {name} has shape {list(found)}, but config.json implies {list(implied)}"
        )
    if surplus := report["unexpected_keys"]:
        log.warning("%d stored weights are not used, such as %s", len(surplus), min(surplus))
    return model
