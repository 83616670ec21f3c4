"""What an encoder-decoder's generation_config.json asks of every output, on any route."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, ValidationError

from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.tokenizer_files import read_config
from outrider_router.inputs.validation import EngineRequest
from outrider_runtime.errors import StartupError

_LONGEST_NGRAM = 32


class GenerationRules(BaseModel):
    """As transformers' `generate` applies them. The shard puts `forced_bos_token_id` first."""

    eos_token_id: int | list[int] | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None
    min_length: int | None = Field(default=None, ge=0, lt=2**24)
    min_new_tokens: int | None = Field(default=None, ge=0, lt=2**24)
    no_repeat_ngram_size: int | None = Field(default=None, ge=0, le=_LONGEST_NGRAM)

    @classmethod
    def read(cls, folder: Path, vocab_size: int) -> Self | None:
        """None if it asks for nothing. Older checkpoints have these settings in config.json."""
        if not (path := folder / "generation_config.json").exists():
            path = folder / "config.json"
        fix = "correct it, or start with --generation-config none"
        try:
            rules = cls.model_validate(read_config(path))
        except ValidationError as error:
            first = error.errors()[0]
            raise StartupError(f"{first['loc'][0]} in {path}: {first['msg']}; {fix}") from None
        for name in ("eos_token_id", "forced_eos_token_id"):
            if not 0 <= (_first(getattr(rules, name)) or 0) < vocab_size:
                raise StartupError(f"{name} in {path} is outside the vocabulary; {fix}")
        return rules if rules.forces_eos or rules.min_tokens or rules.no_repeat_ngram_size else None

    @property
    def forces_eos(self) -> bool:
        return _first(self.forced_eos_token_id) is not None

    @property
    def min_tokens(self) -> int:
        """Of an output. transformers counts a forced BOS, and in `min_length` the start token."""
        counted = (self.min_length or 1) - 1 if self.min_new_tokens is None else self.min_new_tokens
        has_end = _first(self.eos_token_id) is not None
        return max(counted - (self.forced_bos_token_id is not None), 0) * has_end

    def add_to(self, message: EngineRequest, request: GenerateRequest) -> None:
        """A request's own constraints and `min_tokens` take their place."""
        if request.sampling.grammar or request.sampling.allowed_token_ids:
            return
        rules = pb.GenerationRules(
            forced_last_id=None if request.ignore_eos else _first(self.forced_eos_token_id),
            min_tokens=0 if request.sampling.min_tokens else self.min_tokens,
            eos_id=_first(self.eos_token_id),
            no_repeat_ngram_size=self.no_repeat_ngram_size,
        )
        for prompt in message.prompts:
            rules.max_tokens = prompt.max_new_tokens
            for sampling in prompt.samplings:
                sampling.generation_rules.CopyFrom(rules)


def _first(ids: int | list[int] | None) -> int | None:
    return min(ids, default=None) if isinstance(ids, list) else ids
