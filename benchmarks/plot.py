"""Draws throughput against latency from the JSON files of `run.py curve`."""

import json
from pathlib import Path

import click
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter


@click.command()
@click.argument("image", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("reports", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(image: Path, reports: tuple[Path, ...]) -> None:
    """Write IMAGE, with a line for each of the REPORTS, named as its file is."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_pace, by_start = figure.subplots(1, 2, sharey=True)
    for path in reports:
        middles = {
            name: sorted(runs, key=lambda run: run["tokens_per_second"])[(len(runs) - 1) // 2]
            for name, runs in json.loads(path.read_bytes()).items()
        }
        speeds = [run["tokens_per_second"] for run in middles.values()]
        paces = [run["token_ms"] for run in middles.values()]
        if None in paces:
            raise click.ClickException(f"{path} has a workload with only one token a request")
        starts = [run["first_token_ms"][0] for run in middles.values()]
        for axes, latencies in ((by_pace, paces), (by_start, starts)):
            axes.plot(latencies, speeds, marker="o", label=path.stem)
            for name, point in zip(middles, zip(latencies, speeds, strict=True), strict=True):
                axes.annotate(name, point, xytext=(6, -9), textcoords="offset points", fontsize=8)
    by_pace.set(xlabel="time per token, ms (median request)", ylabel="output tokens a second")
    by_start.set(xlabel="time to the first token, ms (median)", xscale="log")
    by_pace.legend(title="labels: requests at once")
    for axes in (by_pace, by_start):
        axes.grid(alpha=0.3)
        axes.margins(x=0.1)  # for the last label
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    by_pace.set_xlim(left=0)
    by_pace.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    main()
