"""Which class implements a draft head. The launcher asks it too, so it imports no torch."""

from importlib import import_module
from typing import Any, NamedTuple

from outrider_shard.errors import UnsupportedError
from outrider_shard.models.drafters.kinds import HeadKind
from outrider_shard.models.registry import resolve_architecture

# Tools that export a model through transformers, which drops the head, copy it into such a file.
# Often the index does not list it.
MTP_FILES = ("mtp.safetensors", "model_mtp.safetensors", "model-mtp.safetensors")
_MTP_LAYER_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


class HeadClass(NamedTuple):
    """A module of `drafters/`, and a subclass of `DraftHead` in it."""

    module: str
    class_name: str

    def load(self) -> Any:
        module = import_module(f"outrider_shard.models.drafters.{self.module}")
        return getattr(module, self.class_name)


# For --draft-model. Each takes the target, a `BuildContext`, its own `ModelSource`, and the
# target's text config.
DRAFT_HEADS: dict[HeadKind, HeadClass] = {
    HeadKind.EAGLE3: HeadClass("eagle3", "Eagle3Head"),
    HeadKind.DFLASH: HeadClass("dflash", "DFlashHead"),
    HeadKind.MEDUSA: HeadClass("medusa", "MedusaHead"),
    HeadKind.GEMMA4_ASSISTANT: HeadClass("gemma4_assistant", "Gemma4Assistant"),
}
# By the module of the target's architecture. They take the same, but no `ModelSource`.
_MTP_HEADS = {
    "deepseek.glm4_moe": HeadClass("mtp", "DeepseekMTP"),
    "deepseek.v3": HeadClass("mtp", "DeepseekMTP"),
    "deepseek.v3_2": HeadClass("mtp", "DeepseekMTP"),
    "qwen.qwen3_5": HeadClass("mtp", "Qwen3_5MTP"),
    "qwen.qwen4": HeadClass("mtp_qwen4", "Qwen4MTP"),
    "state_space.nemotron_h": HeadClass("mtp", "NemotronHMTP"),
}


def mtp_layer_count(raw_config: dict[str, Any]) -> object:
    """What the config promises. None if it is silent, as Qwen3-Next's is about its head."""
    text_config = raw_config.get("text_config") or raw_config
    counts = (text_config.get(name) for name in _MTP_LAYER_COUNTS)
    return next((count for count in counts if count is not None), None)


def mtp_head_class(raw_config: dict[str, Any]) -> HeadClass | None:
    """For the head that this model's checkpoint may hold, if that is implemented."""
    try:
        found = _MTP_HEADS.get(resolve_architecture(raw_config).module)
    except UnsupportedError:
        return None
    return None if mtp_layer_count(raw_config) == 0 else found
