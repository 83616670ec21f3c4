"""The warm-up's dummy runs of an encoder-decoder's encoder."""

import time
from collections.abc import Sequence

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.cache_spec import pages_for
from outrider_shard.runner.model_runner import ModelRunner

_GPU_TIMED_TOKENS, _CPU_TIMED_TOKENS = 4096, 64


def run_encoder(runner: ModelRunner, info: pb.EncoderInfo, lengths: Sequence[int]) -> float:
    """Encodes inputs of these lengths, or as many clips, onto page 0. Returns the seconds."""
    runs = [
        pb.EncoderRun(pages=[0] * pages_for(info.audio_tokens))
        if info.audio_tokens
        else pb.EncoderRun(pages=[0] * pages_for(length), content=bytes(4 * length))
        for length in lengths
    ]
    start = time.perf_counter()
    runner.launch(pb.Step(encoder_runs=runs)).wait()
    return time.perf_counter() - start


def run_largest_encoding(
    runner: ModelRunner, info: pb.EncoderInfo, longest: int, prefill_tokens: int
) -> None:
    """A step's inputs have at most `prefill_tokens` in all, unless there is only one."""
    if info.audio_tokens:  # every count of clips, so that the libraries have planned for each
        for count in range(max(prefill_tokens // longest, 1), 0, -1):
            run_encoder(runner, info, [longest] * count)
        return
    whole, rest = divmod(max(prefill_tokens, longest), longest)
    run_encoder(runner, info, [longest] * whole + [rest] * bool(rest))


def measure_encoder_token_seconds(
    runner: ModelRunner, info: pb.EncoderInfo, longest: int, prefill_tokens: int, *, on_gpu: bool
) -> float:
    tokens = min(_GPU_TIMED_TOKENS if on_gpu else _CPU_TIMED_TOKENS, prefill_tokens)
    length = info.audio_tokens or min(longest, tokens)
    lengths = [length] * max(tokens // length, 1)
    # A CPU takes seconds over a large model's clip.
    tries = 1 if info.audio_tokens and not on_gpu else 2
    return min(run_encoder(runner, info, lengths) for _ in range(tries)) / sum(lengths)
