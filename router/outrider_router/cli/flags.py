"""The router's flags. The launcher offers them too."""

import ipaddress
import math
import os
from contextlib import suppress
from pathlib import Path

import click
from click.core import ParameterSource

from outrider_router.inputs.chat.detection.parser_names import check_parser_names
from outrider_runtime.cli.options import option
from outrider_runtime.config import USUAL_REQUESTS, ServerConfig
from outrider_runtime.errors import StartupError
from outrider_runtime.sockets import Address

_MAX_COUNT = 2**31 - 1


def _count(flag: str, meaning: str, least: int = 1, most: int = _MAX_COUNT) -> click.Option:
    def within(text: str) -> int:
        return int(click.IntRange(least, most)(text))

    return option(flag, meaning, type=within, metavar="N")


def _seconds(flag: str, meaning: str) -> click.Option:
    return option(flag, meaning, type=click.IntRange(1, _MAX_COUNT), metavar="SECONDS")


def _hostname(context: click.Context, _: click.Parameter, value: str) -> str:
    """Shells and containers set HOSTNAME to the machine's name, which is no wish to bind it."""
    if not value:
        raise click.BadParameter("it is empty; for every interface, give 0.0.0.0")
    source = context.get_parameter_source("hostname")
    if source is ParameterSource.ENVIRONMENT:
        with suppress(ValueError):
            ipaddress.ip_address(value)
            return value
    elif source is not ParameterSource.DEFAULT:
        return value
    # An image cannot set HOSTNAME, since the container's runtime does.
    return os.environ.get("OUTRIDER_DEFAULT_HOSTNAME") or ServerConfig.hostname


def _listed(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(one for value in values for one in value.split(",") if one)


def _networks(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    try:
        return tuple(
            str(ipaddress.ip_network(one, False)) for one in _listed(context, parameter, values)
        )
    except ValueError as error:
        raise click.BadParameter(f"{error}; give one such as 10.0.0.0/8") from None


def _addresses(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[Address, ...]:
    try:
        addresses = tuple(map(Address.parse, _listed(context, parameter, values)))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if len(set(addresses)) < len(addresses):
        raise click.BadParameter("one is there twice")
    return addresses


def _finite(_: click.Context, __: click.Parameter, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter("it is not a number")
    return value


def _parser_name(
    context: click.Context, parameter: click.Parameter, name: str | None
) -> str | None:
    given = context.params | {parameter.name: name}
    try:
        check_parser_names(given.get("tool_call_parser"), given.get("reasoning_parser"))
    except StartupError as error:
        raise click.UsageError(error.message) from None
    return name or None


OPTIONS = {  # by their topic in --help
    "Model": [
        option(
            "--tokenizer-config-path",
            "A tokenizer config whose chat template replaces the model's.",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
        ),
        option(
            "--trust-request-chat-template",
            "Run a chat_template that a request brings. It is a program, with no limit on time.",
            is_flag=True,
        ),
        option(
            "--tool-call-parser",
            "The format of tool calls, by vLLM's name. [default: from the chat template]",
            callback=_parser_name,
            metavar="NAME",
        ),
        option(
            "--reasoning-parser",
            "The format of reasoning, by vLLM's name. [default: from the chat template]",
            callback=_parser_name,
            metavar="NAME",
        ),
        option(
            "--enable-auto-tool-choice",
            "vLLM's flag. It has no effect: this is always on.",
            is_flag=True,
            expose_value=False,
        ),
    ],
    "Server": [
        option("--hostname", "Address to listen on; 0.0.0.0 for all.", callback=_hostname),
        option(
            "--port",
            "0 picks a free one.",
            "-p",
            envvar=["AIP_HTTP_PORT", "PORT"],
            type=click.IntRange(0, 65535),
            metavar="PORT",
        ),
        option(
            "--unix-socket",
            "Listen on this socket instead of a port.",
            type=click.Path(dir_okay=False, readable=False, path_type=Path),
        ),
        option("--api-key", "Requests must bring it as a bearer token.", hide_input=True),
        option(
            "--cors-allow-origin",
            "An origin whose pages may use the server, besides loopback; repeatable. * allows any.",
            multiple=True,
            callback=_listed,
        ),
        option(
            "--graceful-termination-timeout",
            "How long open requests may go on after SIGTERM.",
            "-g",
            type=click.IntRange(0),
            metavar="SECONDS",
        ),
        _count(
            "--http-workers",
            "Processes for HTTP and text; 0 leaves that to the one that schedules. "
            "[default: 4, or one for each replica, within half of the cores; none on up to 4 "
            "cores, or for one replica on a CPU]",
            least=0,
            most=256,
        ),
        _seconds("--client-timeout", "A client that sends or reads nothing this long is cut off."),
        _seconds("--stream-keep-alive", "A stream that is silent this long gets a comment."),
    ],
    "Stored responses": [
        option(
            "--state-dir",
            "A folder that keeps those of /v1/responses over a restart. [default: in memory]",
            type=click.Path(file_okay=False, path_type=Path),
        ),
        _count("--responses-max-bytes", "Beyond this size, the oldest are evicted.", 1, 2**63 - 1),
        _seconds("--responses-max-age", "How long each is kept."),
    ],
    "Device": [
        _count(
            "--num-replicas",
            "The data parallel size: copies of the model, behind one address.",
            most=1024,
        )
    ],
    "Several hosts": [
        option(
            "--shard-addresses",
            "Shards that run elsewhere: all of one replica, and then of the next.",
            multiple=True,
            callback=_addresses,
            metavar="HOST:PORT,...",
        ),
        _seconds("--connect-timeout", "How long to wait for those at the start, as they load."),
    ],
    "Recovery": [
        _seconds("--recovery-timeout", "How long requests wait for lost shards to come back."),
    ],
    "Telemetry": [
        option("--trace-content", "Put messages, tools and outputs in spans.", is_flag=True),
    ],
    "Limits on a request": [
        _count("--max-input-tokens", "Longest prompt. [default: one less than the total]"),
        _count(
            "--max-total-tokens",
            "Longest prompt plus output. [default: the context, or what the KV cache holds]",
            least=2,
        ),
        _count("--max-stop-sequences", "Most stop strings.", least=0, most=1024),
        _count("--max-top-n-tokens", "Most likely tokens given at a position.", least=0, most=256),
        _count("--max-best-of", "Highest best_of."),
        _count("--max-client-batch-size", "Most prompts in one request."),
        _count("--payload-limit", "Largest body, in bytes."),
    ],
    "Images": [
        _count("--max-images", "Most images in one request.", least=0),
        _count("--max-image-pixels", "Largest image, before it is resized."),
        _seconds("--max-video-seconds", "Longest video."),
        _count("--max-video-tokens", "A video is reduced to fit this; 0 for no video.", least=0),
        _count("--image-cache-tokens", "Room for encoded images. A prompt's must all fit in it."),
        _count("--max-image-fetch-size", "Largest download, in bytes; 0 for none.", 0, 2**63 - 1),
        _seconds("--image-fetch-timeout", "How long a download may take."),
        option(
            "--allow-image-network",
            "A network to fetch images from, though it is not public; repeatable.",
            multiple=True,
            callback=_networks,
            metavar="CIDR",
        ),
    ],
    "Audio": [
        _count("--max-audio-bytes", "Largest upload of a recording.", 1, 2**63 - 1),
        _seconds("--max-audio-seconds", "Longest recording."),
    ],
    "Batching": [
        _count(
            "--max-concurrent-requests",
            f"Queued and running; more get 429. [default: {USUAL_REQUESTS} for each replica]",
            most=65535,
        ),
        _count("--max-batch-size", "Most choices running at once. [default: all that fit]"),
        _count(
            "--max-batch-prefill-tokens",
            "Prompt tokens in one step. [default: 8192 on a GPU, 512 on a CPU]",
        ),
        _count("--max-batch-total-tokens", "Cap on the KV cache. [default: from the free memory]"),
        option(
            "--prefix-caching",
            "Reuse the KV of prompts' common beginnings.",
            type=lambda text: str(text).lower() in ("1", "true", "yes", "on"),
            metavar="true|false",
        ),
        _count("--validation-workers", "Threads for templates and tokenizing.", most=256),
    ],
    "Sampling": [
        option(
            "--generation-config",
            "Where /v1 takes unset sampling fields from: auto is the model's "
            "generation_config.json; none (or vllm) is OpenAI's defaults.",
            type=click.Choice(["auto", "none", "vllm"]),
        ),
        option("--disable-grammar-support", "Refuse grammars and forced tool calls.", is_flag=True),
        option(
            "--watermark-gamma",
            "Share of the vocabulary that a watermark favours.",
            type=click.FloatRange(0, 1),
            callback=_finite,
        ),
        option(
            "--watermark-delta",
            "What it adds to their logits.",
            type=click.FloatRange(-100, 100),
            callback=_finite,
        ),
    ],
}
