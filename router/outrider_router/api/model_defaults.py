"""The sampling defaults in a model's generation_config.json, which /v1 gives to unset fields."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from outrider_router.api.bodies import Body
from outrider_router.inputs.tokenizer_files import read_config
from outrider_runtime.errors import StartupError

_FILE = "generation_config.json"
# These change what transformers generates, unless they have this value. We have no such fields.
_NOT_APPLIED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "top_h": None,
}
# But for these, which an encoder-decoder's outputs follow on every route.
_WHISPER_RULES = ("begin_suppress_tokens", "suppress_tokens")
_GENERATION_RULES = (
    *("forced_bos_token_id", "forced_eos_token_id"),
    *("min_length", "min_new_tokens", "no_repeat_ngram_size"),
)

_Request = TypeVar("_Request", bound=BaseModel)

log = logging.getLogger(__name__)


class _GenerationConfig(Body):
    """With the ranges that a request's fields have."""

    do_sample: bool | None = None
    max_new_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    typical_p: float | None = Field(default=None, gt=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    skip_special_tokens: bool | None = None


@dataclass(frozen=True)
class ModelDefaults:
    """What the model's authors recommend. Without arguments, nothing."""

    sampling: dict[str, Any] = field(default_factory=dict)  # by the names of a request's fields
    max_new_tokens: int | None = None
    not_applied: Sequence[str] = ()

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises `StartupError` for a value that a request could not have."""
        given = read_config(folder / _FILE)
        try:
            config = _GenerationConfig.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise StartupError(
                f"{first['loc'][0]} in {folder / _FILE}: {first['msg']}; "
                "correct it, or start with --generation-config none"
            ) from None
        sampling = config.model_dump(exclude_none=True, exclude={"do_sample", "max_new_tokens"})
        # Most files that lack do_sample were written by a tool, and recommend nothing.
        if config.do_sample is False:
            sampling["temperature"] = 0.0
        others = [key for key, off in _NOT_APPLIED.items() if given.get(key) not in (None, off)]
        model = read_config(folder / "config.json") if others else {}
        if model.get("is_encoder_decoder"):
            applied = _WHISPER_RULES if model.get("model_type") == "whisper" else _GENERATION_RULES
            others = [key for key in others if key not in applied]
        return cls(sampling, config.max_new_tokens, tuple(others))

    def fill(self, body: _Request) -> _Request:
        """A value that the request has given stays, even a neutral one."""
        unset = {k: v for k, v in self.sampling.items() if k not in body.model_fields_set}
        return body.model_copy(update=unset) if unset else body

    def report(self) -> None:
        held = [f"{name}={value}" for name, value in self.sampling.items()]
        if self.max_new_tokens:
            held.append(f"max_tokens={self.max_new_tokens} in chat")
        if held:
            log.info(
                "sampling defaults on /v1, from %s: %s (--generation-config none turns them off)",
                _FILE,
                ", ".join(held),
            )
        else:
            log.info("sampling defaults on /v1 are OpenAI's: temperature=1, with no filter")
        if self.not_applied:
            log.warning("not applied from %s: %s", _FILE, ", ".join(self.not_applied))
