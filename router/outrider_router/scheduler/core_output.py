"""What the scheduler says about a request: one record, in process and across a socket."""

from typing import Protocol

import msgspec

from outrider_proto import generate_pb2 as pb


class EngineCoreOutput(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One request's share of a step. Its first admission and its failure have records too."""

    token_ids: list[int] = []
    logprobs: list[float] = []
    # Top logprobs, prompt logprobs and sampling errors. They apply before the tokens.
    extras: tuple[pb.RowExtras, ...] = ()
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    cached_tokens: int | None = None  # set at the first admission: the prefix cache hit
    error: str | None = None
    is_invalid_request: bool = False  # the error is the request's fault, not the server's


class OutputSink(Protocol):
    """Where a request's records go."""

    def put(self, output: EngineCoreOutput, /) -> int | None:
        """None to go on. To end the request, how many of the record's tokens belong to it.

        It must not raise, block or call the scheduler.
        """
