"""An adapter's adapter_config.json, read as PEFT reads its `LoraConfig`."""

import math
import time
from typing import Any

import regex

from outrider_runtime.errors import StartupError
from outrider_shard.lora.sources import CONFIG_FILE

HONOURED = frozenset(
    {
        *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("base_model_name_or_path", "auto_mapping"),
    }
)
# They bear only on training, on a refused setting, or on tensors that are refused by their names.
WITHOUT_EFFECT = frozenset(
    {
        *("revision", "task_type", "peft_version", "inference_mode", "runtime_config"),
        *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "velora_config"),
        *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
        *("megatron_core", "qalora_group_size"),
        "merge_weights",  # early versions of PEFT saved it
    }
)
# Any other value is refused, and so is a setting that we do not know, if it is on.
ONLY: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to initialize also change the base's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
    **dict.fromkeys(("use_dora", "use_qalora", "lora_bias"), (False,)),
    **dict.fromkeys(("modules_to_save", "target_parameters", "layer_replication"), ([],)),
    **dict.fromkeys(("trainable_token_indices", "megatron_config"), ([], {})),
    **dict.fromkeys(("alora_invocation_tokens", "arrow_config", "use_bdlora"), ()),
    **dict.fromkeys(("kasa_config", "monteclora_config"), ()),
}
_DEFAULT_TARGETS = ["q_proj", "v_proj", "c_attn"]  # PEFT's, in the families for which it has any
# A whole name overrides layers_to_transform, but PEFT may cut those of so long a list to suffixes.
_LONG_LIST = 20
_PATTERN_SECONDS = 3


class AdapterConfig:
    """Modules go by the names that the adapter's own tensors have."""

    def __init__(self, raw: dict[str, Any]) -> None:
        for setting, value in raw.items():
            if value is None or setting in HONOURED or setting in WITHOUT_EFFECT:
                continue
            if value not in ONLY[setting] if setting in ONLY else value:
                raise StartupError(
                    f"{CONFIG_FILE} sets {setting} to {value!r}, which is not supported"
                )
        self.raw = raw
        self._seconds_left = float(_PATTERN_SECONDS)
        self._compiled: dict[str, Any] = {}

    @property
    def starts_random(self) -> bool:
        """Whether PEFT gives a target without tensors random weights, and not neutral ones."""
        return not self.raw.get("init_lora_weights", True)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        try:
            rank = self._of_module("r", "rank_pattern", module)
            alpha = self._of_module("lora_alpha", "alpha_pattern", module)
            if not all(type(number) in (int, float) for number in (rank, alpha)):
                raise ValueError("r and lora_alpha must be numbers")
            return rank, alpha / (math.sqrt(rank) if self.raw.get("use_rslora") else rank)
        except (ArithmeticError, AttributeError, TypeError, ValueError, regex.error) as error:
            raise StartupError(f"{CONFIG_FILE} has no valid rank and alpha: {error}") from error

    def targets(self, module: str) -> bool:
        """Whether PEFT adapts this matrix. If not, it ignores the tensors for it."""
        try:
            return self._targets(module)
        except (TypeError, regex.error) as error:
            raise StartupError(f"{CONFIG_FILE} has no valid target modules: {error}") from error

    def _targets(self, module: str) -> bool:
        excluded = self.raw.get("exclude_modules")
        if excluded and self._names("exclude_modules", excluded, module):
            return False
        if (wanted := self.raw.get("target_modules")) is None:
            wanted = _DEFAULT_TARGETS
        if isinstance(wanted, str):
            if self.raw.get("layers_to_transform") not in (None, []):
                raise TypeError("layers_to_transform needs a list of them, as in PEFT")
            if wanted.lower() == "all-linear":
                return not module.endswith(("lm_head", "embed_tokens", "wte", "wpe"))
            return self._names("target_modules", wanted, module)
        if module not in wanted:
            return self._names("target_modules", wanted, module) and self._is_in_layers(module)
        if len(wanted) >= _LONG_LIST and not self._is_in_layers(module):
            raise StartupError(
                f"target_modules has {module}, and layers_to_transform leaves it out"
            )
        return True

    def _names(self, setting: str, names: str | list[str], module: str) -> bool:
        """A string is a pattern for the whole name, and a list has names or their last parts."""
        if isinstance(names, str):
            return self._match(setting, names, module, whole=True) is not None
        parts = module.split(".")
        return any(".".join(parts[start:]) in names for start in range(len(parts)))

    def _is_in_layers(self, module: str) -> bool:
        if (layers := self.raw.get("layers_to_transform")) in (None, []):
            return True
        names = self.raw.get("layers_pattern") or []
        starts = [rf"(?:^|.*?\.){name}" for name in ([names] if isinstance(names, str) else names)]
        for start in starts or [r".*?\.[^.]*"]:
            if found := self._match("layers_pattern", rf"{start}\.(?P<layer>\d+)\.", module):
                chosen = [layers] if isinstance(layers, int) else layers
                return found["layer"] is not None and int(found["layer"]) in chosen
        return False

    def _of_module(self, setting: str, exceptions: str, module: str) -> Any:
        for key, value in (self.raw.get(exceptions) or {}).items():
            if self._match(exceptions, rf"(.*\.)?({key})$", module):
                return value
        return self.raw.get(setting, 8)

    def _match(self, setting: str, pattern: str, module: str, *, whole: bool = False) -> Any:
        """A pattern could take for ever, and `re` would hold up the steps meanwhile."""
        start = time.monotonic()
        if pattern not in self._compiled:
            self._compiled[pattern] = regex.compile(pattern)
        match = self._compiled[pattern].fullmatch if whole else self._compiled[pattern].match
        try:
            return match(module, concurrent=True, timeout=max(self._seconds_left, 0))
        except TimeoutError:
            raise StartupError(f"its {setting} takes too long to match") from None
        finally:
            self._seconds_left -= time.monotonic() - start
