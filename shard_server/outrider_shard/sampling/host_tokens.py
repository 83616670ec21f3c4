"""A row's output on the host, for the logits processors that cannot work on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.transfer import DeviceEvent
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import Ints
from outrider_shard.batch.output import NO_TOKEN


class TokensInFlight:
    """Token ids, [rows, n], on their way to the host."""

    def __init__(self, copy: Tensor, device: torch.device) -> None:
        """`copy` is from a `download` that is queued already."""
        self._copy, self._copied = copy, DeviceEvent(device, spins=True)
        self._lists: list[list[int]] | None = None

    def __getitem__(self, index: int) -> list[int]:
        """Waits for the work that was queued before them, and for none that came later."""
        if self._lists is None:
            self._copied.wait()
            self._lists = self._copy.numpy().astype(np.int64).tolist()
        tokens = self._lists[index]
        return [token for token in tokens if token != NO_TOKEN] if NO_TOKEN in tokens else tokens


@dataclass(slots=True)
class Context:
    """What precedes the token that is being sampled."""

    output: Sequence[int]
    drafts: Sequence[int]  # they follow the output, and may yet be rejected
    last_token: int  # of the drafts, the output or the prompt


class HostTokens:
    """One row's output. It has only tokens that were kept, and so only grows."""

    def __init__(self, new: pb.NewRow) -> None:
        self._given_token = new.token_ids[-1]  # the prompt's last, if there is no output
        self._output = new.token_ids[new.prompt_tokens :]
        self._expected: list[tuple[TokensInFlight, int]] = []

    def expect(self, sampled: TokensInFlight, index: int) -> None:
        self._expected.append((sampled, index))

    def output(self) -> Sequence[int]:
        """Waits for the pass that sampled last."""
        for sampled, index in self._expected:
            self._output += sampled[index]
        self._expected.clear()
        return self._output

    def context(self) -> Context:
        """Of the next token. It waits as `output` does."""
        output = self.output()
        return Context(output, (), output[-1] if output else self._given_token)


def lines_of(users: Ints, width: int) -> Ints:
    """The lines of logits of the rows with these indices in a pass."""
    return (users[:, None] * width + np.arange(width)).ravel()


def contexts_of(
    host_tokens: npt.NDArray[np.object_], users: Ints, drafts: TokensInFlight | None
) -> list[Context]:
    """For `lines_of` these users. `host_tokens` has the `HostTokens` of the pass's rows."""
    if drafts is None:
        return [tokens.context() for tokens in host_tokens[users].tolist()]
    contexts = []
    for index in users.tolist():
        first, drafted = host_tokens[index].context(), drafts[index]
        lasts = enumerate([first.last_token, *drafted])
        contexts += [Context(first.output, drafted[:count], last) for count, last in lasts]
    return contexts
