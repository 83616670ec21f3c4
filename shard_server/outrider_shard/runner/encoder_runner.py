"""The model runner of a pooling encoder: a step is whole sequences, and nothing outlasts it."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.transfer import StaticBuffer, upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import Ints
from outrider_shard.batch.output import IntermediateTensors, ModelRunnerOutput
from outrider_shard.forward.graph_capture import Graph, graph_recorder_for
from outrider_shard.models.encoder import Encoder, EncoderInput
from outrider_shard.models.model import LoadedModel
from outrider_shard.models.pooling.pooler import PooledTokens

# A graph has room for sequences of this mean length, and for a few however short they are.
_MIN_MEAN_TOKENS, _MIN_SEQUENCES = 8, 16
_NO_ROWS = np.empty(0, bool)


class _Shape(NamedTuple):
    """Of a pass's input, which is one array: ids, positions, token types, and the starts."""

    tokens: int
    sequences: int

    @property
    def stride(self) -> int:
        """Triton would compile its kernels again for a pointer that is not aligned."""
        return self.tokens + self.tokens % 2

    @property
    def size(self) -> int:
        return 3 * self.stride + self.sequences + 1

    def pack(self, sequences: pb.Sequences, lengths: Ints) -> Ints:
        packed, ends = np.zeros(self.size, np.int64), lengths.cumsum()
        count, starts = int(lengths.sum()), packed[3 * self.stride :]
        ids, positions, types = packed[: 3 * self.stride].reshape(3, -1)[:, :count]
        ids[:] = np.frombuffer(sequences.token_ids, "<i4")
        positions[:] = np.arange(count) - (ends - lengths).repeat(lengths)
        if sequences.token_types:
            types[:] = np.frombuffer(sequences.token_types, np.uint8)
        starts[1:] = count
        starts[1 : 1 + len(ends)] = ends
        return packed

    def unpack(self, packed: Tensor) -> EncoderInput:
        ids, positions, types = packed[: 3 * self.stride].view(3, -1)[:, : self.tokens]
        return EncoderInput(ids, positions, types, packed[3 * self.stride : self.size])


class EncoderRunner:
    """As `ModelRunner`, for steps with `sequences`. Only one thread may call it."""

    media = grammars = None

    def __init__(self, model: LoadedModel, graph_tokens: Iterable[int] = ()) -> None:
        """A step of up to one of `graph_tokens` is padded to it, and replays a graph."""
        assert isinstance(model.decoder, Encoder) and model.pooler
        self._encode, self._pooler, self._device = model.decoder.encode, model.pooler, model.device
        self._shapes = [
            _Shape(tokens, max(tokens // _MIN_MEAN_TOKENS, _MIN_SEQUENCES))
            for tokens in sorted(graph_tokens)
        ]
        size = max((shape.size for shape in self._shapes), default=0)
        self._input = StaticBuffer(size, torch.int64, model.device)
        self._graphs: dict[_Shape, Graph] = {}
        recorder = graph_recorder_for(model.device, model.backend.fast_paths)
        for shape in reversed(self._shapes):
            self._input.write(shape.pack(pb.Sequences(token_ids=bytes(4)), np.ones(1, np.int64)))
            forward = partial(self._encode, shape.unpack(self._input.tensor))
            forward()  # kernels cannot be tuned while a graph is captured
            self._graphs[shape] = recorder.capture(forward)

    def reset(self) -> None:
        """There is nothing to forget."""

    def capture_next(self) -> bool:
        """No graph is left for later."""
        return False

    def launch(
        self, step: pb.Step, received: IntermediateTensors | None = None
    ) -> ModelRunnerOutput:
        """Queues the step on the device."""
        sequences, output = step.sequences, ModelRunnerOutput(self._device)
        lengths, unpooled = (
            np.frombuffer(field, "<i4").astype(np.int64)
            for field in (sequences.lengths, sequences.unpooled_tokens)
        )
        hidden = self._forward(sequences, lengths)
        tokens = PooledTokens.of(lengths, unpooled)
        indices = upload(tokens.indices(lengths.cumsum() - lengths), self._device)
        output.when_done_with_array(
            partial(_fill, output.result), self._pooler(hidden, indices, tokens)
        )
        return output.mark_launched(_NO_ROWS)

    def _forward(self, sequences: pb.Sequences, lengths: Ints) -> Tensor:
        wanted = _Shape(int(lengths.sum()), len(lengths))
        for shape in self._shapes[bisect_left(self._shapes, (wanted.tokens, 0)) :]:
            if wanted.sequences <= shape.sequences:
                self._input.write(shape.pack(sequences, lengths))
                self._graphs[shape].replay()
                return self._graphs[shape].output
        batch = wanted.unpack(upload(wanted.pack(sequences, lengths), self._device))
        return self._encode(batch._replace(images=dict(sequences.images)))


def _fill(result: pb.StepResult, vectors: npt.NDArray[np.float32]) -> None:
    result.pooled = vectors.tobytes()
