"""The settings that the launcher, the router and the shards all take."""

import os
import re
from dataclasses import dataclass, fields
from typing import Any, Self

import click

from outrider_runtime import credentials

_LEVELS = {"trace": "DEBUG", "warn": "WARNING", "off": "CRITICAL"} | {
    name.lower(): name for name in ("DEBUG", "INFO", "WARNING", "ERROR")
}


@dataclass(frozen=True)
class CommonSettings:
    json_output: bool = False
    otlp_endpoint: str | None = None
    otlp_service_name: str | None = None
    trust_remote_code: bool = False

    @classmethod
    def take(cls, options: dict[str, Any]) -> Self:
        """Removes them from a command's `options`."""
        return cls(**{field.name: options.pop(field.name) for field in fields(cls)})


def _endpoint(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    """TGI also takes a bare host and port, without TLS."""
    if not value:
        return None
    url = value if "://" in value else f"http://{value}"
    if not re.fullmatch(r"https?://[^\s/]+(/\S*)?", url):
        raise click.BadParameter(f"{value!r} is not a URL such as http://collector:4317")
    return url


OPTIONS = {  # by their topic in --help
    "Model": [
        click.Option(
            ["--trust-remote-code"],
            envvar=["HF_MODEL_TRUST_REMOTE_CODE", "TRUST_REMOTE_CODE"],
            is_flag=True,
            help="Load pickled weights, and run the model's own code.",
        ),
    ],
    "Several hosts": credentials.OPTIONS,
    "RequestContextMiddleware": [
        click.Option(
            ["--json-output"], envvar="JSON_OUTPUT", is_flag=True, help="Log a JSON object a line."
        ),
        click.Option(
            ["--otlp-endpoint"],
            envvar="OTLP_ENDPOINT",
            callback=_endpoint,
            metavar="URL",
            help="Send traces to this collector. The OTEL_* variables work too.",
        ),
        click.Option(
            ["--otlp-service-name"],
            envvar="OTLP_SERVICE_NAME",
            metavar="NAME",
            help="Their service.name. [default: OTEL_SERVICE_NAME, or TGI's]",
        ),
    ],
}


def log_level() -> str:
    """From LOG_LEVEL: a level, or a filter such as `info,text_generation_router=debug`."""
    parts = (os.environ.get("LOG_LEVEL") or os.environ.get("OUTRIDER_LOG_LEVEL", "")).split(",")
    names = (part.strip().lower() for part in parts)
    return next((_LEVELS[name] for name in names if name in _LEVELS), "INFO")


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # For a service called prometheus, Kubernetes sets PROMETHEUS_PORT=tcp://10.0.0.7:9090.
        for name, value in list(os.environ.items()):
            if name.endswith("PORT") and value.startswith(("tcp://", "udp://", "sctp://")):
                del os.environ[name]
        # We read only the W3C's headers, and FastAPI fails on one that is not installed.
        os.environ.pop("OTEL_PROPAGATORS", None)
        return super().parse_args(ctx, args)
