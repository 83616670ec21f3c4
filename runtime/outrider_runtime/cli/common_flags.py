"""The flags that the launcher, the router and the shards all take."""

import os
import re
from pathlib import Path
from typing import Any

import click

from outrider_runtime.cli.options import option
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError

_LEVELS = {"trace": "DEBUG", "warn": "WARNING", "off": "CRITICAL"} | {
    name.lower(): name for name in ("DEBUG", "INFO", "WARNING", "ERROR")
}


def _endpoint(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    """TGI also takes a bare host and port, without TLS."""
    if not value:
        return None
    url = value if "://" in value else f"http://{value}"
    if not re.fullmatch(r"https?://[^\s/]+(/\S*)?", url):
        raise click.BadParameter(f"{value!r} is not a URL such as http://collector:4317")
    return url


_TLS_FILES = {
    "cert": "This side's certificate, for mutual TLS between the router and the shards.",
    "key": "Its private key.",
    "ca": "The authority that has signed the other side's.",
}

_CREDENTIALS = [
    option(
        "--shard-token", "A secret that the router must show to shards on TCP.", hide_input=True
    ),
    *(
        option(
            f"--shard-tls-{name}",
            meaning,
            type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
        )
        for name, meaning in _TLS_FILES.items()
    ),
]
OPTIONS = {  # by their topic in --help
    "Model": [
        option(
            "--trust-remote-code",
            "Load pickled weights, and run the model's own code.",
            envvar=["HF_MODEL_TRUST_REMOTE_CODE", "TRUST_REMOTE_CODE"],
            is_flag=True,
        ),
    ],
    "Several hosts": _CREDENTIALS,
    "Telemetry": [
        option("--json-output", "Log a JSON object a line.", is_flag=True),
        option(
            "--otlp-endpoint",
            "Send traces to this collector. The OTEL_* variables work too.",
            callback=_endpoint,
            metavar="URL",
        ),
        option(
            "--otlp-service-name",
            "Their service.name. [default: OTEL_SERVICE_NAME, or TGI's]",
            metavar="NAME",
        ),
    ],
}


def _log_level() -> str:
    """From LOG_LEVEL: a level, or a filter such as `info,text_generation_router=debug`."""
    parts = (os.environ.get("LOG_LEVEL") or os.environ.get("OUTRIDER_LOG_LEVEL", "")).split(",")
    names = (part.strip().lower() for part in parts)
    return next((_LEVELS[name] for name in names if name in _LEVELS), "INFO")


def config_from_flags(**flags: Any) -> OutriderConfig:
    """Adds the settings that have a variable and no flag."""
    names = ("AIP_HEALTH_ROUTE", "AIP_PREDICT_ROUTE", "COMPUTE_TYPE")
    variables = {name.lower(): os.environ.get(name) or None for name in names}
    return OutriderConfig.of(**flags, **variables, log_level=_log_level())


class Command(click.Command):
    """A command that ends with one line on a `StartupError`."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(error.message) from error

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # For a service called prometheus, Kubernetes sets PROMETHEUS_PORT=tcp://10.0.0.7:9090.
        for name, value in list(os.environ.items()):
            if name.endswith("PORT") and value.startswith(("tcp://", "udp://", "sctp://")):
                del os.environ[name]
        # We read only the W3C's headers, and FastAPI fails on one that is not installed.
        os.environ.pop("OTEL_PROPAGATORS", None)
        if token := os.environ.get("HF_API_TOKEN"):  # TGI's name for the Hub library's variable
            os.environ["HF_TOKEN"] = token
        return super().parse_args(ctx, args)
