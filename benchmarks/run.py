"""Measures any OpenAI-compatible server over streaming HTTP. See docs/benchmarks.md."""

import json
from contextlib import suppress
from dataclasses import asdict
from typing import TextIO

import aiohttp
import click
import uvloop

from harness.client import Target, open_session, with_target
from harness.client_processes import client_processes
from harness.measuring import Result, measure, shortened
from harness.workloads import SUITES

_COLUMNS = (
    *("workload", "tok/s", "first token, ms (p50 / p99)", "per token, ms", "p99 gap, ms"),
    *("GPU busy", "cache hits", "runs"),
)


def _row(name: str, results: list[Result]) -> list[str]:
    median = sorted(results, key=lambda result: result.tokens_per_second)[(len(results) - 1) // 2]
    optional = (
        *((median.token_ms, ",.2f"), (median.gap_p99_ms, ",.1f")),
        *((median.busy_share, ".1%"), (median.cached_share, ".1%")),
    )
    return [
        name,
        f"{median.tokens_per_second:,.1f}",
        " / ".join(f"{ms:,.1f}" for ms in median.first_token_ms),
        *("-" if value is None else format(value, spec) for value, spec in optional),
        "; ".join(f"{result.tokens_per_second:,.1f}" for result in results),
    ]


async def _fixed_acceptance_length(url: str) -> float | None:
    """Other servers have no /info, or another."""
    async with open_session() as session, session.get(f"{url}/info") as response:
        with suppress(aiohttp.ContentTypeError, ValueError, AttributeError):
            length: float | None = (await response.json()).get("fixed_acceptance_length")
            return length
    return None


@click.command(context_settings={"show_default": True})
@with_target
@click.argument("suite", type=click.Choice(list(SUITES)))
@click.argument("names", metavar="[WORKLOAD]...", nargs=-1)
@click.option("--runs", type=click.IntRange(1), default=3, help="The median run is reported.")
@click.option("--processes", type=click.IntRange(1), default=4, help="They share the clients.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write every run here.")
def main(
    target: Target,
    suite: str,
    names: tuple[str, ...],
    runs: int,
    processes: int,
    json_file: TextIO | None,
) -> None:
    """Run a suite's workloads (all, unless some are named) against a running server."""
    workloads = SUITES[suite]
    if unknown := set(names) - set(workloads):
        raise click.UsageError(f"{suite} has {', '.join(workloads)}; not {', '.join(unknown)}")
    fixed_length = uvloop.run(_fixed_acceptance_length(target.url))
    if fixed_length:
        click.echo(f"The acceptance length is fixed at {fixed_length:g} tokens a pass.\n")
    click.echo(f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}")
    report = {}
    with client_processes(processes) as clients:
        for name in names or workloads:
            measure(target, shortened(workloads[name]), clients)
            results = [measure(target, workloads[name], clients) for _ in range(runs)]
            click.echo(f"| {' | '.join(_row(name, results))} |")
            report[name] = [
                asdict(result) | {"fixed_acceptance_length": fixed_length} for result in results
            ]
    if json_file:
        json.dump(report, json_file, indent=2)


if __name__ == "__main__":
    main()
