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
    by_tpot, by_ttft = figure.subplots(1, 2, sharey=True)
    for path in reports:
        medians = {
            name: sorted(runs, key=lambda run: run["tokens_per_second"])[(len(runs) - 1) // 2]
            for name, runs in json.loads(path.read_bytes()).items()
        }
        speeds = [run["tokens_per_second"] for run in medians.values()]
        tpots = [run["token_ms"] for run in medians.values()]
        if None in tpots:
            raise click.ClickException(f"{path} has a workload with only one token a request")
        starts = [run["first_token_ms"][0] for run in medians.values()]
        for axes, latencies in ((by_tpot, tpots), (by_ttft, starts)):
            axes.plot(latencies, speeds, marker="o", label=path.stem)
            for name, point in zip(medians, zip(latencies, speeds, strict=True), strict=True):
                axes.annotate(name, point, xytext=(6, -9), textcoords="offset points", fontsize=8)
    by_tpot.set(xlabel="time per token, ms (median request)", ylabel="output tokens a second")
    by_ttft.set(xlabel="time to the first token, ms (median)", xscale="log")
    by_tpot.legend(title="labels: requests at once")
    for axes in (by_tpot, by_ttft):
        axes.grid(alpha=0.3)
        axes.margins(x=0.1)  # for the last label
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    by_tpot.set_xlim(left=0)
    by_tpot.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    main()
