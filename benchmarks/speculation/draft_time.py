"""Times decode passes with and without drafts, in this process. See docs/benchmarks.md."""

import statistics
from pathlib import Path

import click

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.rank_info import RankInfo
from outrider_shard.runner.dummy_steps import time_step
from outrider_shard.runner.warmup import warm_up
from outrider_shard.server.main import load

_PASSES = 16
_CASES = ((1, 256), (1, 8000), (16, 1000))  # rows, and each one's context


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--draft-model", help="A folder. Without it, the model's MTP head or n-grams draft.")
@click.option("--drafts", "draft_tokens", type=click.IntRange(1, 15), default=4, show_default=True)
@click.option("--deterministic", is_flag=True)
def main(folder: Path, draft_model: str | None, draft_tokens: int, deterministic: bool) -> None:
    """The model in FOLDER gets random weights. Times are in ms, each the median of five."""
    settings = OutriderConfig.of(
        load_format="dummy",
        speculate=draft_tokens,
        draft_model=draft_model,
        deterministic=deterministic,
    )
    request = pb.WarmupRequest(max_rows=16, max_total_tokens=8192, max_cache_tokens=1 << 15)
    runner, response = warm_up(
        load(folder, settings, RankInfo(), may_span_hosts=False), settings, request
    )

    def milliseconds(rows: int, context: int, drafts: int) -> float:
        decode = pb.Decode(rows=range(rows), extra_passes=_PASSES - 1, draft_tokens=drafts)
        case = (runner, response.page_counts[:1], pb.Step(decode=decode), rows, context, 1)
        return statistics.median(time_step(*case) for _ in range(5)) / _PASSES * 1000

    click.echo(f"| rows | context | plain | with {draft_tokens} drafts | ratio |")
    click.echo("|---|---|---|---|---|")
    for rows, context in _CASES:
        plain, drafting = (milliseconds(rows, context, drafts) for drafts in (0, draft_tokens))
        click.echo(
            f"| {rows} | {context:,} | {plain:.2f} | {drafting:.2f} | {drafting / plain:.2f} |"
        )


if __name__ == "__main__":
    main()
