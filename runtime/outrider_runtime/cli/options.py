"""Declares a flag together with its environment variable and its default."""

from typing import Any

import click

from outrider_runtime.config import OutriderConfig

_DEFAULTS = OutriderConfig().by_flag()


def option(flag: str, meaning: str, *aliases: str, **details: Any) -> click.Option:
    """Unless given, its variable is its name in capitals, and its default is `OutriderConfig`'s."""
    name = flag.removeprefix("--").replace("-", "_")
    details.setdefault("envvar", name.upper())
    if name in _DEFAULTS and not details.get("required"):
        details.setdefault("default", _DEFAULTS[name])
    return click.Option([*aliases, flag], help=meaning, **details)


def int_option(
    flag: str, meaning: str, least: int = 1, most: int | None = None, **details: Any
) -> click.Option:
    """An `option` for a whole number, whose range --help shows."""
    details.setdefault("metavar", "N")
    return option(flag, meaning, type=click.IntRange(least, most), **details)
