"""Tells a draft head's kind from its config.json. The launcher does too, so this has no torch."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from outrider_runtime.errors import StartupError
from outrider_shard.weights.files import has_only_medusa_heads


class HeadKind(StrEnum):
    """As `/info` names it."""

    MTP = "mtp"
    EAGLE3 = "eagle3"
    DFLASH = "dflash"
    MEDUSA = "medusa"
    GEMMA4_ASSISTANT = "gemma4-assistant"


# Their configs look like those of EAGLE-3 or DFlash, but they have further weights or inputs.
_RELATIVES = ("peagle", "domino", "dspark")


def head_kind(raw_config: Mapping[str, Any]) -> HeadKind | None:
    """None for a model that runs alone. It refuses a head of a kind that is not implemented."""
    if algorithm := raw_config.get("speculators_model_type"):
        if algorithm not in (HeadKind.EAGLE3, HeadKind.DFLASH):
            raise _not_implemented(algorithm)
        return HeadKind(algorithm)
    model_type, architectures = raw_config.get("model_type"), raw_config.get("architectures")
    if model_type in ("gemma4_assistant", "gemma4_unified_assistant"):
        return HeadKind.GEMMA4_ASSISTANT
    if model_type in ("medusa", "mlp_speculator"):  # vLLM's layout of Medusa, and IBM's heads
        raise _not_implemented(model_type)
    if has_only_medusa_heads(raw_config):
        return HeadKind.MEDUSA
    names = str(architectures).lower()
    if relative := next((name for name in _RELATIVES if f"{name}draftmodel" in names), None):
        raise _not_implemented(relative)
    if "dflash" in names or "dflash_config" in raw_config:
        return HeadKind.DFLASH
    # The EAGLE authors' checkpoints call themselves LlamaForCausalLM.
    if "eagle3" in names or "draft_vocab_size" in raw_config:
        return HeadKind.EAGLE3
    return None


def _not_implemented(name: object) -> StartupError:
    return StartupError(
        f"draft heads of the type {name!r} are not implemented; those of EAGLE-3, DFlash and "
        "Medusa (in TGI's layout) are"
    )
