"""Starts a server for a benchmark, on a loopback port."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import aiohttp
import click
import psutil

from harness.client import Target, open_session, stream


@contextmanager
def launch_server(flags: Sequence[str]) -> Iterator[tuple[psutil.Popen, Target]]:
    """Yields at once; see `wait_until_ready`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-P", "-m", "launcher", *flags, f"--port={port}"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        try:
            yield launcher, Target(f"http://127.0.0.1:{port}", {}, range(100, 30_001))
        finally:
            launcher.terminate()


async def wait_until_ready(launcher: psutil.Popen, target: Target) -> None:
    body = target.body(target.random_prompt(128), 1)
    while launcher.poll() is None:
        with suppress(aiohttp.ClientError, click.ClickException):
            async with open_session() as session:
                await stream(session, target.url, body)
                return
        await asyncio.sleep(0.02)
    raise click.ClickException("the launcher has exited")


def components(launcher: psutil.Popen, name: str) -> list[psutil.Process]:
    return [child for child in launcher.children() if f"outrider_{name}" in child.cmdline()]
