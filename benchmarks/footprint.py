"""Measures an idle server's memory and CPU use. See docs/benchmarks.md."""

import time

import click
import psutil


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))


@click.command(context_settings={"show_default": True})
@click.argument("pid", type=int)
@click.option("--seconds", type=click.FloatRange(1), default=60.0, help="How long to watch.")
def main(pid: int, seconds: float) -> None:
    """Add up the memory and the CPU time of process PID and its descendants."""
    try:
        processes = [root := psutil.Process(pid), *root.children(recursive=True)]
        before = _cpu_seconds(processes)
        time.sleep(seconds)
        share = (_cpu_seconds(processes) - before) / seconds
        held = sum(process.memory_full_info().pss for process in processes)
    except psutil.Error as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"{len(processes)} processes: {held / 2**30:.2f} GiB (PSS), {share:.2%} of a core")


if __name__ == "__main__":
    main()
