"""Answers prompts on Outrider's shard, in this process, with a fixed number of drafts a pass.

A server would adapt that number to its host, and so give another figure on each.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.rank_info import RankInfo
from outrider_shard.forward.forward_pass import BufferSizes
from outrider_shard.layers.cache_spec import pages_for
from outrider_shard.runner.model_runner import ModelRunner
from outrider_shard.server.main import load
from speculation.eagle3.generate import TARGET
from speculation.eagle3.prompts import ANSWER_TOKENS

_ROWS, _ROW_TOKENS = 16, 256
_EOS = 2
Passes = list[list[int]]  # an answer's tokens, by the pass that gave them; the prefill is the first


def serve(prompts: Sequence[list[int]], drafts: int, **flags: Any) -> list[Passes]:
    """Greedily. `flags` are the launcher's."""
    folder = Path(hf_hub_download(TARGET, "config.json")).parent
    config = OutriderConfig.of(speculate=drafts, dtype="bfloat16", **flags)
    sizes = BufferSizes([_ROWS * pages_for(_ROW_TOKENS)], _ROWS, _ROW_TOKENS)
    runner = ModelRunner(load(folder, config, RankInfo(), may_span_hosts=False), sizes)
    answers: list[Passes] = []
    for first in range(0, len(prompts), _ROWS):
        step = _prefill(prompts[first : first + _ROWS])
        rows = list(step.prefill.rows)
        batch: list[Passes] = [[] for _ in rows]
        while rows:
            result = runner.launch(step).wait()
            tokens = iter(result.token_ids)
            for row, count in zip(list(rows), result.token_counts, strict=True):
                room = ANSWER_TOKENS - sum(map(len, batch[row]))
                new = [next(tokens) for _ in range(count)][:room]
                batch[row].append(new[: new.index(_EOS) + 1] if _EOS in new else new)
                if _EOS in new or len(new) == room:
                    rows.remove(row)
            step = pb.Step(decode=pb.Decode(rows=rows, draft_tokens=drafts))
        runner.reset()
        answers += batch
    return answers


def _prefill(prompts: Sequence[list[int]]) -> pb.Step:
    row_pages = pages_for(_ROW_TOKENS)
    pages = range(len(prompts) * row_pages)
    rows, indices = zip(*(divmod(page, row_pages) for page in pages), strict=True)
    return pb.Step(
        new_rows=[
            pb.NewRow(row=row, token_ids=prompt, prompt_tokens=len(prompt))
            for row, prompt in enumerate(prompts)
        ],
        new_pages=[pb.NewPages(rows=rows, indices=indices, pages=pages)],
        prefill=pb.Prefill(rows=range(len(prompts)), token_counts=map(len, prompts)),
    )
