"""TGI's responses, described for the OpenAPI file.

Routes build plain dicts, which is faster. The fuzzing test holds them to these models.
"""

from typing import Literal

from pydantic import BaseModel


class PromptToken(BaseModel):
    """A token of the prompt."""

    id: int
    text: str
    logprob: float | None


class Token(PromptToken):
    """A generated token."""

    special: bool


class SequenceDetails(BaseModel):
    """How one sequence was generated."""

    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None
    prefill: list[PromptToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | None = None


class OtherSequence(SequenceDetails):
    """A sequence of `best_of` that was not the best."""

    generated_text: str


class Details(SequenceDetails):
    """The details of the best sequence, and the other sequences."""

    best_of_sequences: list[OtherSequence] | None = None


class Generated(BaseModel):
    """The response of /generate."""

    generated_text: str
    details: Details | None = None
