"""A pooling encoder's steps, in graphs and outside them."""

import numpy as np
import torch

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.forward.graph_capture import Graph
from outrider_shard.loader.model_loader import load_model
from outrider_shard.runner import encoder_runner
from tiny_encoders import one_by_one, random_texts, save_encoder


class Replays:
    """Records the sizes of the graphs that run. On a CPU, a replay calls the function again."""

    def __init__(self, recorder):
        self._recorder, self.sizes = recorder, []

    def capture(self, function):
        if self._recorder:
            replay, output = self._recorder.capture(function)
        else:
            replay, output = (lambda: output.copy_(function())), function()
        return Graph(lambda: (self.sizes.append(len(output)), replay()), output)


@torch.no_grad()
def test_padding_to_a_graph_changes_no_vector(tmp_path, device, monkeypatch):
    reference = save_encoder("bert", tmp_path)
    model = load_model(tmp_path, OutriderConfig.of(dtype="float32"), ParallelState(), device)
    real = encoder_runner.graph_recorder_for(device, model.backend.fast_paths)
    replays = Replays(real if device.type == "cuda" else None)
    monkeypatch.setattr(encoder_runner, "graph_recorder_for", lambda *_: replays)
    runner = encoder_runner.EncoderRunner(model, [32, 256])
    batches = ([20, 12], [5], [2] * 16, [1] * 17, [30, 3], [1] * 33, [150, 107])
    launched = []
    for lengths in batches:  # all before any is waited for
        texts = random_texts(lengths, token_types=2)
        ids, types = (torch.cat(column).numpy() for column in zip(*texts, strict=True))
        sequences = pb.Sequences(
            token_ids=ids.astype("<i4").tobytes(),
            token_types=types.astype(np.uint8).tobytes(),
            lengths=np.array(lengths, "<i4").tobytes(),
            unpooled_tokens=bytes(4 * len(lengths)),
        )
        launched.append((texts, runner.launch(pb.Step(sequences=sequences))))
    for texts, output in launched:
        expected = torch.cat([states.mean(0) for states in one_by_one(reference, texts)])
        np.testing.assert_allclose(np.frombuffer(output.wait().pooled, "<f4"), expected, atol=2e-4)
    assert replays.sizes == [32, 32, 32, 256, 256]
