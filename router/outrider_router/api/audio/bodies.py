"""The fields of OpenAI's audio forms, and the JSON that the Hub's client sends."""

import binascii
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from outrider_router.api.bodies import Body, Unsupported, field_error
from outrider_router.api.cache_salt import SaltedBody
from outrider_router.engine.transcription.transcript import TranscriptionRequest

_NO_SPEAKERS = "the model does not tell speakers apart"
_ONE_PATH = "each part is decoded once, with only a temperature"


def _granularities(given: Any) -> Any:
    listed = [given] if isinstance(given, str) else given
    if "word" in listed:
        raise ValueError("word timestamps are not supported; ask for segment")
    return listed


class AudioForm(SaltedBody):
    """A form's values are all text, so they are converted."""

    model_config = ConfigDict(strict=False)
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        "chunking_strategy": Unsupported("recordings are always cut at pauses", ("auto",)),
        "include": Unsupported("verbose_json has each segment's avg_logprob"),
        "keywords": Unsupported("write them in the prompt"),
        "known_speaker_names": Unsupported(_NO_SPEAKERS),
        "known_speaker_references": Unsupported(_NO_SPEAKERS),
        "languages": Unsupported("give one language, or none to detect it"),
        "to_language": Unsupported("the model translates only to English", ("en",)),
        "use_beam_search": Unsupported(_ONE_PATH, ("false", "False")),
        "top_k": Unsupported(_ONE_PATH, ("0", "-1")),
        "top_p": Unsupported(_ONE_PATH, ("1", "1.0")),
        "repetition_penalty": Unsupported(_ONE_PATH, ("1", "1.0")),
    }

    file: bytes = Field(json_schema_extra={"format": "binary"})
    model: str | None = None
    language: str | None = Field(default=None, description="Of the speech; else it is detected.")
    prompt: str = Field(default="", description="Spellings and style, for every part.")
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = Field(default=0, ge=0, le=2)
    timestamp_granularities: Annotated[
        list[Literal["segment"]], BeforeValidator(_granularities)
    ] = Field(default_factory=list)
    stream: bool = False
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    priority: int = Field(default=0, ge=-(2**31), lt=2**31, description="Lower is sooner.")
    ignore_eos: bool = Field(default=False, description="For benchmarks.")
    max_completion_tokens: int | None = Field(default=None, ge=1, description="With ignore_eos.")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.stream and self.response_format not in ("json", "text"):
            raise field_error("stream", "needs the response_format json or text")
        if self.ignore_eos != (self.max_completion_tokens is not None):
            raise field_error(
                "max_completion_tokens",
                "and ignore_eos are for benchmarks, and need each other",
            )
        return self

    def to_request(self, task: Literal["transcribe", "translate"]) -> TranscriptionRequest:
        return TranscriptionRequest(
            self.file,
            task,
            language=self.language,
            prompt=self.prompt,
            temperature=self.temperature,
            seed=self.seed,
            fixed_tokens=self.max_completion_tokens,
            is_stream=self.stream,
            cache_salt=self.cache_salt,
            priority=self.priority,
            model=self.model,
        )


class _HubGeneration(Body):
    """transformers' `generate_kwargs`."""

    model_config = ConfigDict(extra="forbid")

    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    temperature: float = Field(default=0, ge=0, le=2)
    do_sample: bool = True
    num_beams: Literal[1] = 1


class _HubParameters(Body):
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        "return_timestamps": Unsupported("only segments have timestamps", (True, False)),
        "language": Unsupported("give it in generation_parameters"),
        "task": Unsupported("give it in generation_parameters"),
    }

    return_timestamps: bool = False
    generation_parameters: _HubGeneration | None = None
    generate_kwargs: _HubGeneration | None = None


def _from_base64(text: Any) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except (TypeError, ValueError):
        raise ValueError("must be an audio file in base64; this model only transcribes") from None


class HubBody(SaltedBody):
    """The Hub's client sends this if it has parameters, and otherwise the bare file."""

    inputs: Annotated[bytes, BeforeValidator(_from_base64)]
    parameters: _HubParameters = _HubParameters()

    def to_request(self) -> TranscriptionRequest:
        given = self.parameters
        settings = given.generation_parameters or given.generate_kwargs or _HubGeneration()
        return TranscriptionRequest(
            self.inputs,
            settings.task,
            language=settings.language,
            temperature=settings.temperature if settings.do_sample else 0,
            cache_salt=self.cache_salt,
        )
