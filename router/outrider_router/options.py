"""The router's settings. The launcher offers them too."""

import ipaddress
from dataclasses import dataclass

import click
from click.core import ParameterSource

_MAX_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    hostname: str = "127.0.0.1"
    port: int = 3000
    max_concurrent_requests: int = 1024
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    prefix_caching: bool = True
    graceful_termination_timeout: int = 90


def _hostname(context: click.Context, _: click.Parameter, value: str) -> str:
    """Shells and containers set HOSTNAME to the machine's name, which is no wish to bind it."""
    if context.get_parameter_source("hostname") is ParameterSource.ENVIRONMENT:
        try:
            ipaddress.ip_address(value)
        except ValueError:
            return Settings.hostname
    return value


def _token_limit(flag: str, meaning: str, default: str, least: int = 1) -> click.Option:
    return click.Option(
        [f"--{flag}"],
        envvar=flag.upper().replace("-", "_"),
        type=click.IntRange(least, _MAX_COUNT),
        metavar="TOKENS",
        help=f"{meaning} [default: {default}]",
    )


OPTIONS = [
    click.Option(
        ["--hostname"],
        envvar="HOSTNAME",
        default=Settings.hostname,
        callback=_hostname,
        help="Address to listen on; 0.0.0.0 for every interface.",
    ),
    click.Option(
        ["-p", "--port"],
        envvar="PORT",
        type=click.IntRange(0, 65535),
        metavar="PORT",
        default=Settings.port,
        help="0 picks a free one.",
    ),
    click.Option(
        ["--max-concurrent-requests"],
        envvar="MAX_CONCURRENT_REQUESTS",
        type=click.IntRange(1, 65535),
        metavar="COUNT",
        default=Settings.max_concurrent_requests,
        help="Queued and running requests. Any more get 429.",
    ),
    _token_limit("max-input-tokens", "Longest prompt.", "one less than the total"),
    _token_limit(
        "max-total-tokens",
        "Longest prompt plus output.",
        "the model's context, or what the KV cache holds",
        least=2,
    ),
    _token_limit(
        "max-batch-prefill-tokens",
        "Prompt tokens in one step. Longer prompts take several steps.",
        "8192 on a GPU, 512 on a CPU",
    ),
    _token_limit("max-batch-total-tokens", "Cap on the KV cache.", "sized from the free memory"),
    click.Option(
        ["--prefix-caching"],
        envvar="PREFIX_CACHING",
        type=bool,
        metavar="true|false",
        default=Settings.prefix_caching,
        help="Reuse the KV of prompts' common beginnings.",
    ),
    click.Option(
        ["-g", "--graceful-termination-timeout"],
        envvar="GRACEFUL_TERMINATION_TIMEOUT",
        type=click.IntRange(0),
        metavar="SECONDS",
        default=Settings.graceful_termination_timeout,
        help="How long open requests may go on after SIGTERM.",
    ),
]
