"""TGI's launcher flags and variables that no component here declares as its own.

They have no bearing on results, and are accepted with a note.
"""

import os
import platform
from importlib import metadata
from typing import Any

import click

from outrider_runtime.cli.options import int_option, option
from outrider_runtime.errors import StartupError

# Each flag with why it has no effect. True marks a switch.
_WITHOUT_EFFECT = {
    "disable-custom-kernels": (True, "ATTENTION and --disable-fast-paths choose the kernels"),
    "waiting-served-ratio": (False, "prompts join running batches in chunks"),
    "max-waiting-tokens": (False, "prompts join running batches in chunks"),
    "enable-prefill-logprobs": (True, "they are always available"),
    "prometheus-port": (False, "as in TGI, /metrics is on the main port"),
    "master-addr": (False, "the shards meet through a private file"),
    "master-port": (False, "the shards meet through a private file"),
    "usage-stats": (False, "nothing reports usage anywhere"),
    "ngrok": (True, "there is no tunnel"),
    "ngrok-authtoken": (False, "there is no tunnel"),
    "ngrok-edge": (False, "there is no tunnel"),
}
_VARIABLES_WITHOUT_EFFECT = {
    "PREFILL_CHUNKING": "long prompts are always chunked",
    "USE_FLASH_ATTENTION": "ATTENTION and --disable-fast-paths choose the kernels",
    "REQUEST_LOGPROBS": "prefill logprobs are always available",
    "TGI_WIGGLE_ROOM": "memory is measured; --cuda-memory-fraction leaves more of it free",
}


OPTIONS = {
    "Limits on a request": [
        int_option("--max-input-length", "Older name of --max-input-tokens.", most=2**31 - 1)
    ],
    "TGI's flags that have no effect here": [
        option(f"--{flag}", f"{why[0].upper()}{why[1:]}.", is_flag=switch or None)
        for flag, (switch, why) in _WITHOUT_EFFECT.items()
    ],
    "Other": [click.Option(["-e", "--env"], is_flag=True, help="Log the versions in use.")],
}


def translate(values: dict[str, Any]) -> list[str]:
    """Takes these flags out of `values`, applies the older names, and returns the lines to log."""

    def take(flag: str) -> Any:
        return values.pop(flag.replace("-", "_"))

    if length := take("max-input-length"):
        if values["max_input_tokens"]:
            raise StartupError("give --max-input-tokens or --max-input-length, not both")
        values["max_input_tokens"] = length

    given = [flag for flag in _WITHOUT_EFFECT if take(flag) not in (None, False)]
    idle = [(f"--{flag}", _WITHOUT_EFFECT[flag][1]) for flag in given]
    idle += [(name, why) for name, why in _VARIABLES_WITHOUT_EFFECT.items() if name in os.environ]
    notes = [f"{name} has no effect: {why}" for name, why in idle]
    return [*notes, _versions()] if take("env") else notes


def _versions() -> str:
    found = [f"Python {platform.python_version()} on {platform.platform()}"]
    for name in ("outrider", "torch", "transformers", "triton", "flashinfer-python", "llguidance"):
        found += [f"{name} {each.version}" for each in metadata.distributions(name=name)][:1]
    return ", ".join(found)
