"""TGI's responses, described for the OpenAPI file.

Routes build plain dicts, which is faster. The fuzzing test holds them to these models.
"""

from typing import Literal

from pydantic import BaseModel


class PromptToken(BaseModel):
    id: int
    text: str
    logprob: float | None


class Token(PromptToken):
    special: bool


class SequenceDetails(BaseModel):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None
    prefill: list[PromptToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | None = None


class OtherSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: list[OtherSequence] | None = None


class Generated(BaseModel):
    generated_text: str
    details: Details | None = None
